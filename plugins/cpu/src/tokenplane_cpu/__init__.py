"""The CPU backend: vectorised, threaded C++ kernels, and traces that replay as one native call."""

from tokenplane_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
