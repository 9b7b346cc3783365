"""Tensor parallelism. These tests get a device of two chips, unless the run has more."""
