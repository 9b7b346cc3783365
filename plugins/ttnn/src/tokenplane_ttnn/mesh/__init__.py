"""Tensor parallelism. ttnn runs each op on every chip of a mesh, over that chip's own part of each tensor."""
