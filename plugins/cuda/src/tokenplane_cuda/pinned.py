"""Reads of page-locked buffers that wait only for the copy that filled them, and not for the work queued since."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

import tokenplane as tp
from tokenplane_cuda.driver import call
from tokenplane_cuda.streams import Streams


class PinnedReads:
    """Follows the writes to page-locked buffers. It is used inside `with session.context`."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._copied: dict[tp.Buffer, Any] = {}  # The event after a copy that was a buffer's last write.
        self._unfollowed: set[tp.Buffer] = set()
        self._bytes: dict[tp.Buffer, tp.Array] = {}
        self._spare_events: list[Any] = []

    def __contains__(self, buffer: tp.Buffer) -> bool:
        return buffer in self._copied

    def note_copy(self, target: tp.Buffer) -> None:
        """A copy to `target` has just been queued on the main stream."""
        if target.spec.memory == "device" or target in self._unfollowed:
            return
        if target not in self._copied:
            self._copied[target] = self._spare_events.pop() if self._spare_events else self._streams.new_event()
        call("cuEventRecord", self._copied[target], self._streams.main)

    def note_write(self, buffer: tp.Buffer) -> None:
        """Something else is about to write `buffer`, so a read must wait for all that is queued."""
        if buffer in self._copied:
            self._spare_events.append(self._copied.pop(buffer))

    def stop_following(self, buffers: Iterable[tp.Buffer]) -> None:
        """Kernels may write these at any time from now on."""
        for buffer in buffers:
            if buffer.spec.memory != "device":
                self.note_write(buffer)
                self._unfollowed.add(buffer)

    def forget(self, buffer: tp.Buffer) -> None:
        """`buffer` is being freed."""
        self.note_write(buffer)
        self._unfollowed.discard(buffer)
        self._bytes.pop(buffer, None)

    def read(self, buffer: tp.Buffer, offset: int, size: int) -> tp.Array:
        """Wait for the buffer's copy, and return some of its bytes."""
        call("cuEventSynchronize", self._copied[buffer])
        if buffer not in self._bytes:
            memory = (ctypes.c_uint8 * buffer.handle.layout.nbytes).from_address(buffer.handle.address)
            self._bytes[buffer] = np.ctypeslib.as_array(memory)
        return self._bytes[buffer][offset : offset + size].copy()
