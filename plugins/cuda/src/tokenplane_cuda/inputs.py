"""A step's small inputs, side by side in one allocation, so that all their changes travel in one copy."""

from bisect import bisect_left, insort
from contextlib import ExitStack

import numpy as np

import tokenplane as tp
from tokenplane_cuda.driver import call, releaser
from tokenplane_cuda.layouts import round_up
from tokenplane_cuda.streams import Streams

_SLAB_BYTES = 1 << 20
_LARGEST_INPUT = 64 << 10
_LARGEST_GAP = 64 << 10  # Sending this much unchanged costs about what a second copy does.


class InputSlab:
    """A write changes the host's mirror only. `flush` must come before any other work on the main stream."""

    def __init__(self, streams: Streams, resources: ExitStack) -> None:
        self._streams = streams
        self._base = int(call("cuMemAlloc", _SLAB_BYTES))
        resources.callback(releaser("cuMemFree", self._base))
        self._mirror = np.zeros(_SLAB_BYTES, np.uint8)
        self._taken: dict[int, int] = {}  # The end of each input, by its offset.
        self._changed: list[tuple[int, int]] = []
        self._stale: list[int] = []  # In order, the offsets of inputs that the device may write, unseen by the mirror.

    def __contains__(self, address: int) -> bool:
        return 0 <= address - self._base < _SLAB_BYTES

    def allocate(self, size: int) -> int | None:
        """The first gap that fits, or None."""
        if size > _LARGEST_INPUT:
            return None
        offset = 0
        for start, stop in [*sorted(self._taken.items()), (_SLAB_BYTES, _SLAB_BYTES)]:
            if offset + size <= start:
                self._taken[offset] = offset + round_up(size, 32)
                return self._base + offset
            offset = stop
        return None

    def free(self, address: int) -> None:
        del self._taken[address - self._base]
        self._stale = [offset for offset in self._stale if offset in self._taken]

    def write(self, address: int, data: tp.Array) -> None:
        start = address - self._base
        self._mirror[start : start + len(data)] = data
        self._changed.append((start, start + len(data)))

    def note_device_write(self, address: int) -> None:
        """A kernel or a copy writes the buffer at `address`, so no upload may pass over it."""
        if address in self and address - self._base not in self._stale:
            insort(self._stale, address - self._base)

    def flush(self) -> None:
        if not self._changed:
            return
        runs: list[list[int]] = []
        for start, stop in sorted(self._changed):
            if runs and self._may_bridge(runs[-1][1], start):
                runs[-1][1] = max(runs[-1][1], stop)
            else:
                runs.append([start, stop])
        for start, stop in runs:
            self._streams.upload(self._base + start, self._mirror[start:stop])
        self._changed.clear()

    def _may_bridge(self, start: int, stop: int) -> bool:
        """Whether one copy may also send the unchanged bytes from `start` to `stop`."""
        if stop <= start:
            return True
        if stop - start > _LARGEST_GAP:
            return False
        last = bisect_left(self._stale, stop) - 1  # Inputs do not overlap, so no earlier one reaches further.
        return last < 0 or self._taken[self._stale[last]] <= start
