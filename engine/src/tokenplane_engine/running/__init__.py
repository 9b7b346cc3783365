"""Runs a step on a device: shapes, buffers, caches and traces."""
