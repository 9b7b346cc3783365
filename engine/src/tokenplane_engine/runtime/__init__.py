"""Puts an engine together, and runs requests through it on a thread of its own."""
