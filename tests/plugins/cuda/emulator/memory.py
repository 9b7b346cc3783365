"""The driver's calls that allocate, copy and fill memory. A device address is the address of host memory."""

import ctypes

import numpy as np

from tests.plugins.cuda.emulator import library
from tests.plugins.cuda.emulator.entry_points import entry
from tests.plugins.cuda.emulator.gpu import Gpu, Refusal, require
from tests.plugins.cuda.emulator.host_memory import poisoned_bytes
from tests.plugins.cuda.emulator.streams import stream_of

_ALIGNMENT = 256


class Memory:
    """It starts as NaN in every float dtype, and as -1."""

    def __init__(self, size: int, *, pinned: bool) -> None:
        self.size, self.pinned = size, pinned
        self._bytes: np.typing.NDArray[np.uint8] | None = poisoned_bytes(size + 2 * _ALIGNMENT)
        self.address = self._bytes.ctypes.data + -self._bytes.ctypes.data % _ALIGNMENT
        library.load().machine_map(self.address, size)

    def release(self) -> None:
        library.load().machine_unmap(self.address, self.size)
        self._bytes = None

    def require_alive(self) -> None:
        require(self._bytes is not None, "memory was freed under queued work", "ILLEGAL_ADDRESS")


def memory_at(gpu: Gpu, address: int, size: int) -> Memory:
    for found in (gpu.objects.get(address), *gpu.objects.values()):
        if isinstance(found, Memory) and found.address <= address <= found.address + found.size - size:
            return found
    # A real driver takes pageable memory too, but then the copy is not asynchronous.
    raise Refusal("INVALID_VALUE", f"{size} bytes at {address:#x} are not within device or pinned memory")


def _allocate(gpu: Gpu, size: int, *, pinned: bool) -> int:
    require(size, "the size is 0")
    require(pinned or size <= cuMemGetInfo(gpu)[0], "out of memory", "OUT_OF_MEMORY")
    memory = Memory(size, pinned=pinned)
    gpu.objects[memory.address] = memory
    return int(memory.address)


def _free(gpu: Gpu, address: int, *, pinned: bool) -> None:
    """It does not wait for queued work, which a real driver may do but does not promise."""
    require(gpu.get(address, Memory).pinned == pinned, "it is the other kind of memory")
    gpu.remove(address, Memory).release()


@entry("QQ")
def cuMemGetInfo(gpu: Gpu) -> tuple[int, int]:
    return gpu.memory_bytes - sum(memory.size for memory in gpu.every(Memory) if not memory.pinned), gpu.memory_bytes


@entry("Qq", capturable=False)
def cuMemAlloc(gpu: Gpu, size: int) -> int:
    return _allocate(gpu, size, pinned=False)


@entry("Qqu", capturable=False)
def cuMemHostAlloc(gpu: Gpu, size: int, flags: int) -> int:
    return _allocate(gpu, size, pinned=True)


@entry("q", capturable=False)
def cuMemFree(gpu: Gpu, address: int) -> None:
    _free(gpu, address, pinned=False)


@entry("q", capturable=False)
def cuMemFreeHost(gpu: Gpu, address: int) -> None:
    _free(gpu, address, pinned=True)


@entry("qqq", capturable=False)
def cuMemcpy(gpu: Gpu, target: int, source: int, size: int) -> None:
    """On the legacy stream, which does not wait for non-blocking ones."""
    for address in (target, source):
        memory_at(gpu, address, size)
    ctypes.memmove(target, source, size)


@entry("qqqq")
def cuMemcpyAsync(gpu: Gpu, target: int, source: int, size: int, stream: int) -> None:
    """The source is read when the copy runs, and not now."""
    ends = memory_at(gpu, target, size), memory_at(gpu, source, size)

    def copy() -> None:
        for end in ends:
            end.require_alive()
        ctypes.memmove(target, source, size)

    stream_of(gpu, stream).submit(copy)


@entry("quqq")
def cuMemsetD8Async(gpu: Gpu, target: int, value: int, size: int, stream: int) -> None:
    memory = memory_at(gpu, target, size)

    def fill() -> None:
        memory.require_alive()
        ctypes.memset(target, value & 0xFF, size)

    stream_of(gpu, stream).submit(fill)
