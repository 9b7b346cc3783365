"""What a meaning may know of a call, beyond the values of its operands."""

import functools
import inspect
from typing import Any, NamedTuple

from tests.plugins.ttnn.shadow.tensors import dtype_name


class Description(NamedTuple):
    """A tensor without its memory, so that a trace may keep it."""

    shape: tuple[int, ...]
    dtype: str
    """In lower case, as "bfloat8_b"."""
    layout: Any
    memory_config: Any


def describe(tensor):
    return Description(tuple(tensor.shape), dtype_name(tensor), tensor.layout, tensor.memory_config())


class Call:
    def __init__(self, device, operands, results, options):
        self.compute_config = options.get("compute_kernel_config")
        self.program_config = options.get("program_config")
        self.arch = device.arch().name.lower()
        self.grid = device.compute_with_storage_grid_size()
        self.results = [describe(tensor) for tensor in results]
        self._operands = {id(array): describe(tensor) for array, tensor in operands}

    def of(self, array):
        """The description of an operand. `array` is the very object that the meaning was given."""
        return self._operands[id(array)]


@functools.cache
def parameters(function):
    """The names of a function's parameters. NumPy's own functions take no setting, whatever they name."""
    return frozenset(inspect.signature(function).parameters) if _is_ours(function) else frozenset()


def _is_ours(function):
    return inspect.isfunction(function) or isinstance(function, functools.partial)
