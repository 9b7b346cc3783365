"""Answers questions about a device's limits: its largest buffer, and its free memory."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from tokenplane import BufferSpec, Device, UnsupportedError

MODEST_BYTES = 1 << 30
"""The free memory that is assumed when defaults are chosen for a device whose memory size is unknown."""


class FreeMemory(NamedTuple):
    """The free bytes of one of a device's memories."""

    size: int
    is_known: bool
    """Whether the device gave the size. If not, `size` is `MODEST_BYTES`, which only serves to choose defaults."""

    def lacks(self, needed: int) -> bool:
        """Return whether `needed` bytes are known not to fit."""
        return self.is_known and needed > self.size


def free_memory(device: Device, memory: str = "device") -> FreeMemory:
    """Return the free bytes of one of a device's memories.

    If the backend neither reports nor declares a size, the result is marked unknown. Core's assumed total is not used.
    """
    is_declared = memory == "device" and device.capabilities.memory_bytes is not None
    info = device.memory_info(memory)  # It also refuses a memory that the device does not have.
    if device.reports_memory or is_declared:
        return FreeMemory(info.free, is_known=True)
    return FreeMemory(MODEST_BYTES, is_known=False)


def fits(device: Device, spec: BufferSpec) -> bool:
    """Return whether a buffer is within the device's `max_buffer_bytes`."""
    limit = device.capabilities.max_buffer_bytes
    return limit is None or device.capabilities.stored_bytes(spec) <= limit


def most_that_fit(device: Device, item_bytes: int, wanted: int) -> int:
    """Return how many of `wanted` items one buffer holds."""
    limit = device.capabilities.max_buffer_bytes
    return wanted if limit is None else min(wanted, limit // item_bytes)


def largest_count(count_fits: Callable[[int], bool], wanted: int) -> int:
    """Return the largest count up to `wanted` that fits, or 0 if none does."""
    return bisect_left(range(1, wanted + 1), True, key=lambda count: not count_fits(count))


def describe_limit(device: Device) -> str:
    """Return the device's name and its largest buffer, worded for an error message."""
    return f"{device.name}, whose largest buffer is {device.capabilities.max_buffer_bytes:,} bytes"


def past_the_limit(device: Device, what: str, remedy: str) -> UnsupportedError:
    """Return the error for a setting or a tensor that needs a larger buffer than the device has."""
    return UnsupportedError(f"{what} is not supported by {describe_limit(device)}: {remedy}")
