"""Tokens a second, beside other runtimes, an earlier commit and the limits of the machine."""
