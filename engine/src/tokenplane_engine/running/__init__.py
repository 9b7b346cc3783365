"""Runs a step on a device: its shape, its input buffers, its trace and its results."""
