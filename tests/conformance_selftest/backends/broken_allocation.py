"""Faults in cache allocation and the device's life."""

import threading

import attrs
import numpy as np

import tokenplane as tp
from tests.conformance_selftest.backends.registry import caught_by
from tests.support.sound_backends import Plain, Queued, held
from tokenplane import Purpose, hookimpl

TRANSFERS, MEMORY = "allocation/test_transfers.py", "allocation/test_memory.py"


@caught_by(MEMORY)
class LeaksTheCachesPadding(Plain):
    @hookimpl
    def allocate(self, spec):
        storage = super().allocate(spec)
        self._used += 256 * (spec.purpose is Purpose.PAGED_KV)
        return storage


@caught_by(MEMORY)
class DeclaresWeightsThatItDoesNotPack(Plain):
    declared = {"weight_bits": 8.5}  # noqa: RUF012


@caught_by(MEMORY)
class DeclaresACacheThatItDoesNotPack(Plain):
    declared = {"kv_bits": 8.5}  # noqa: RUF012


@caught_by(f"{TRANSFERS}::test_every_memory_declared_for_a_cache_holds_one")
class DropsWritesToACacheInItsSecondMemory(Plain):
    declared = {"kv_memories": ("device", "host")}  # noqa: RUF012

    @hookimpl
    def write(self, buffer, data, start):
        if (buffer.spec.purpose, buffer.spec.memory) != (Purpose.PAGED_KV, "host"):
            super().write(buffer, data, start)


@caught_by(MEMORY)
class LeaksWhenAnAllocationFails(Plain):
    @hookimpl
    def allocate(self, spec):
        self._used += 64
        storage = super().allocate(spec)
        self._used -= 64
        return storage


@caught_by(MEMORY)
class LeaksAWorkspaceEachLaunch(Plain):
    def compute(self, kernel):
        self._used += 512
        super().compute(kernel)


@caught_by(MEMORY)
class NeverCountsItsAllocations(Plain):
    @hookimpl
    def memory_info(self):
        return tp.MemoryInfo(total=self._total, free=self._total)


@caught_by(MEMORY)
class ChecksEachAllocationButNotTheirSum(Plain):
    @hookimpl
    def allocate(self, spec):
        used, self._used = self._used, 0
        try:
            return super().allocate(spec)
        finally:
            self._used += used


@caught_by(MEMORY)
class PromisesMemoryThatItLacks(Plain):
    @hookimpl
    def memory_info(self):
        return tp.MemoryInfo(total=3 * self._total, free=3 * self._total - self._used)


@caught_by(MEMORY)
class HandsOutAFreedBlockTwice(Plain):
    recycled = None

    @hookimpl
    def free(self, buffer):
        super().free(buffer)
        self.recycled = {**(self.recycled or {}), buffer.spec: held(buffer)}

    @hookimpl
    def allocate(self, spec):
        storage = super().allocate(spec)
        storage.array = (self.recycled or {}).get(spec, storage.array)
        return storage


@caught_by(MEMORY)
class FreesUnderQueuedWork(Queued):
    @hookimpl
    def free(self, buffer):
        last = self.queue.pop() if self.queue else lambda: None
        self.synchronize()
        held(buffer)[...] = 0  # The storage is reused while the last launch is still queued.
        last()
        Plain.free(self, buffer)


@caught_by(TRANSFERS)
class ReadsAView(Plain):
    @hookimpl
    def read(self, buffer, start, stop):
        return held(buffer)[start:stop]


@caught_by(TRANSFERS)
class KeepsTheCallersArray(Queued):
    @hookimpl
    def write(self, buffer, data, start):
        self.later(Plain.write, buffer, data, start)


@caught_by(TRANSFERS)
class WritesAheadOfQueuedLaunches(Queued):
    @hookimpl
    def write(self, buffer, data, start):
        Plain.write(self, buffer, data, start)

    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        self.synchronize()
        return Plain.copy(self, source, target, source_start, target_start, count)


@caught_by(TRANSFERS)
class StreamsOvertakeQueuedWork(Queued):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count, stream):
        event = super().copy(source, target, source_start, target_start, count, stream)
        if stream is not None:
            self.queue.insert(-1, self.queue.pop())
        return event


@caught_by(TRANSFERS)
class ZeroesTheRestOfAWeightsPanel(Plain):
    @hookimpl
    def write(self, buffer, data, start):
        super().write(buffer, data, start)
        if buffer.spec.purpose is Purpose.WEIGHT:
            stop = start + len(data)
            held(buffer)[stop : stop + -stop % 16] = 0


@caught_by(TRANSFERS)
class PassesIntegersThroughFloat32(Plain):
    @hookimpl
    def write(self, buffer, data, start):
        with np.errstate(invalid="ignore"):
            super().write(buffer, data.astype(np.float32).astype(data.dtype), start)


@caught_by(TRANSFERS)
class StoresBfloat16AsFloat16(Plain):
    @hookimpl
    def write(self, buffer, data, start):
        with np.errstate(all="ignore"):
            super().write(
                buffer, data.astype(np.float32).astype(np.float16) if buffer.dtype == "bfloat16" else data, start
            )


@caught_by(TRANSFERS)
class CopiesToPinnedMemoryAtTheSourcesOffset(Plain):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        start = source_start if target.spec.memory == "pinned" else target_start
        return super().copy(source, target, source_start, start, count)


@caught_by("allocation/test_quantized_storage.py")
class ReadsInt4BackUnsigned(Plain):
    @hookimpl
    def read(self, buffer, start, stop):
        data = super().read(buffer, start, stop)
        return attrs.evolve(data, values=data.values & 7) if buffer.spec.quantization.bits == 4 else data


@caught_by("allocation/test_device_life.py")
class LaunchesOnlyFromItsFirstThread(Plain):
    def __init__(self, index, options):
        super().__init__(index, options)
        self._thread = threading.get_ident()

    def compute(self, kernel):
        if threading.get_ident() == self._thread:
            super().compute(kernel)
