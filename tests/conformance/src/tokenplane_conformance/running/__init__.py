"""Runs the tests against a backend, in a process of their own."""
