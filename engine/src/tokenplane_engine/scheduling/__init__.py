"""Chooses which tokens run next, and in which blocks. Nothing here knows a device."""
