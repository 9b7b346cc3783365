"""A strict stand-in for the CUDA driver, which runs the PTX that NVRTC emitted. It is for tests, and in no wheel.

`entry_points` passes each driver call to a function in `devices`, `memory`, `streams`, `kernels` or `tensor_maps`,
which works on the `Gpu` that is plugged in. `ptx` decodes a kernel, and the interpreter in `machine/` runs it.
"""

from tests.plugins.cuda.emulator import devices, kernels, memory, streams, tensor_maps  # noqa: F401  They register their calls.
from tests.plugins.cuda.emulator.entry_points import plug_in
from tests.plugins.cuda.emulator.gpu import Gpu

__all__ = ["Gpu", "plug_in"]
