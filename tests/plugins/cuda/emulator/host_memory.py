"""The host memory behind an emulated allocation. Every byte starts as 0xFF: NaN in each float dtype, and -1.

A large allocation costs the host only the pages that are written, so a small machine can emulate a card of 80 GB.
One file of poison is mapped over and over across it, and the system copies a page when it is first written.
"""

import ctypes
import functools
import mmap
import os

import numpy as np

POISON = 0xFF
LAZY_BYTES = 16 << 20
"""The size of the file, and of the smallest allocation that maps it."""
_MAP_FIXED = 0x10  # Python's mmap has no name for it.
_NO_ACCESS = 0

_libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]


def poisoned_bytes(size: int) -> np.typing.NDArray[np.uint8]:
    """An array of at least `size` bytes. The memory is returned when the array is dropped."""
    if size < LAZY_BYTES:
        return np.full(size, POISON, np.uint8)
    size += -size % LAZY_BYTES
    # This only reserves the addresses. When it is dropped it unmaps them, with whatever was mapped over them.
    reserved = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=_NO_ACCESS)
    array = np.frombuffer(reserved, np.uint8)
    for offset in range(0, size, LAZY_BYTES):
        _map_poison_at(array.ctypes.data + offset)
    return array


def _map_poison_at(address: int) -> None:
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if _libc_mmap(address, LAZY_BYTES, access, flags, _poison_file(), 0) != address:
        raise MemoryError(f"the host cannot map the emulated card's memory: {os.strerror(ctypes.get_errno())}")


@functools.cache
def _poison_file() -> int:
    descriptor = os.memfd_create("poison")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(bytes([POISON]) * LAZY_BYTES)
    return descriptor
