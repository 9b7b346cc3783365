"""A tensor on the mock device, with the values that it would hold on a chip."""

import itertools
import math
import weakref
from functools import cached_property
from typing import NamedTuple

import numpy as np

clock = itertools.count()
"""Orders allocations and captures."""
LARGEST_POISONED = 1 << 27
"""In elements. A cache may fill the chip's memory, which as float32 would be more than the host has."""


def dtype_name(tensor):
    return tensor.dtype.name.lower()


class Memory:
    """What lies at one address of each chip. A trace keeps this, as it keeps an address, and not the allocation."""

    def __init__(self, real, chips):
        self.born = next(clock)
        self.chips, self.size, self.dtype = chips, math.prod(real.shape), dtype_name(real)
        self.owners = weakref.WeakSet()
        self.description = f"{self.dtype}{list(real.shape)}"

    @cached_property
    def values(self):
        """A row for each chip. New memory holds the worst that it could.

        A huge one holds zeros, which take no room until they change.
        """
        shape, is_integer = (self.chips, self.size), "int" in self.dtype
        if self.chips * self.size > LARGEST_POISONED:
            return np.zeros(shape, self.dtype if is_integer else "f4")
        if is_integer:
            return np.full(shape, min(0x7EADBEEF, np.iinfo(self.dtype).max), self.dtype)
        return np.full(shape, np.nan, "f4")


class DeviceTensor:
    """It has only what the plugin may use, so that nothing reads the mock's zeros by mistake."""

    def __init__(self, real, memory, offset=0):
        self.real, self.shape, self.dtype, self.layout = real, real.shape, real.dtype, real.layout
        self.memory, self.offset = memory, offset
        memory.owners.add(self)

    @cached_property
    def shards(self):
        """A view of its memory on each chip. A reshape may leave out the last rows."""
        return [row[self.offset :][: math.prod(self.shape)].reshape(tuple(self.shape)) for row in self.memory.values]

    def memory_config(self):
        return self.real.memory_config()

    def buffer_address(self):
        return self.real.buffer_address()

    def is_sharded(self):
        return self.real.is_sharded()

    @property
    def padded_shape(self):
        return self.real.padded_shape


class OnOneChip(NamedTuple):
    """One chip's part of a tensor on a mesh. It can only be read."""

    tensor: DeviceTensor
    chip: int


def replaced(value, replace):
    """An op's arguments, with `replace` applied to each tensor among them."""
    if isinstance(value, DeviceTensor):
        return replace(value)
    if isinstance(value, list | tuple):
        return type(value)(replaced(member, replace) for member in value)
    if isinstance(value, dict):
        return {name: replaced(member, replace) for name, member in value.items()}
    return value
