"""Turns outcomes into verdicts, and writes them for a terminal, a browser and a program."""
