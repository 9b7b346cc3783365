"""Keeps a step's results readable while the next step runs."""

import attrs

from tokenplane import Buffer, Device
from tokenplane_engine.running.results import StepResults


class PinnedResults:
    """Keeps the results of two steps in pinned memory. One is read while the device writes the other."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._next: dict[Buffer, Buffer] = {}
        self._last: dict[Buffer, Buffer] = {}

    def keep(self, results: StepResults) -> None:
        """Queue the copies of a step's results. They are valid until the second call after this one."""
        self._next, self._last = self._last, self._next
        results.keep(self._twin)

    def _twin(self, buffer: Buffer) -> Buffer:
        if buffer not in self._next:
            self._next[buffer] = self._device.allocate(attrs.evolve(buffer.spec, memory="pinned"))
        return self._next[buffer]
