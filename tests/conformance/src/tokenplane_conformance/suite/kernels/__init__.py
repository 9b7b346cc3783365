"""Kernel launch."""
