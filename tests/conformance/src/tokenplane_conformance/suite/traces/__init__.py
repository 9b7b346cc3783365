"""Trace capture."""
