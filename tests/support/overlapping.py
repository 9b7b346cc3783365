"""cpu's kernels behind a queue like a GPU's, so that overlapped steps can be compared bit for bit with plain ones."""

import copy
from collections import deque

import attrs

from tokenplane import hookimpl
from tokenplane_cpu import CpuBackend


class Overlapping(CpuBackend):
    """Nothing runs until something waits. A read of a pinned buffer runs only the work up to the last copy into it."""

    def __init__(self, index, options):
        super().__init__(index, options)
        self._queue = deque()
        self.reads_ahead_of_a_step = 0
        """How many reads have returned while a later step was still queued."""

    def _later(self, kind, written, work):
        self._queue.append((kind, written, work))

    @hookimpl
    def capabilities(self):
        return attrs.evolve(super().capabilities(), ran_on="mock", overlaps_steps=True)

    @hookimpl
    def measure_peaks(self):
        """A mock has none, and measuring cpu's takes a second."""

    @hookimpl
    def synchronize(self):
        while self._queue:
            self._queue.popleft()[2]()

    @hookimpl
    def write(self, buffer, data, start):
        kept = copy.deepcopy(data)
        self._later("write", [buffer], lambda: buffer.handle.write(kept, start))

    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        def move():
            target.handle.write(source.handle.read(source_start, source_start + count), target_start)

        self._later("copy", [target], move)
        return True

    @hookimpl
    def launch(self, kernel):
        self._later("step", kernel.writes, lambda: CpuBackend.launch(self, kernel))

    @hookimpl
    def replay_trace(self, record):
        self._later("step", [], record.run)

    @hookimpl
    def release_trace(self, record):
        self.synchronize()
        super().release_trace(record)

    @hookimpl
    def read(self, buffer, start, stop):
        if buffer.spec.memory != "pinned":
            self.synchronize()
        while any(buffer in written for _, written, _ in self._queue):
            self._queue.popleft()[2]()
        self.reads_ahead_of_a_step += any(kind == "step" for kind, _, _ in self._queue)
        return super().read(buffer, start, stop)

    @hookimpl
    def free(self, buffer):
        self.synchronize()
        super().free(buffer)
