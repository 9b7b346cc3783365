"""The main stream with its transfers to and from the host, and the copy streams with their events."""

import ctypes
from collections import deque
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np

import tokenplane as tp
from tokenplane_cuda.driver import DriverError, api, call, releaser

COPY_STREAMS = 4
_STAGE_BYTES = 2 << 20


@attrs.define(eq=False)
class Ticket:
    """A copy on a copy stream. Its event goes back to the pool once the copy is known to be complete."""

    event: Any | None


class _Stage:
    """Pinned memory that a transfer passes through."""

    def __init__(self, resources: ExitStack) -> None:
        self.address = call("cuMemHostAlloc", _STAGE_BYTES, 0)
        resources.callback(releaser("cuMemFreeHost", self.address))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * _STAGE_BYTES).from_address(self.address))


class Streams:
    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self.main, *self._copying = (self._new_stream() for _ in range(1 + COPY_STREAMS))
        # Uploads fill one stage while the other drains. Each has the event after its last upload.
        self._filling, self._draining = ((_Stage(resources), self.new_event()) for _ in range(2))
        self._filled = 0
        self._landing = _Stage(resources)
        self._fork = self.new_event()
        self._spare_events = [self.new_event() for _ in range(4 * COPY_STREAMS)]
        self._in_flight: deque[Ticket] = deque()

    def new_event(self, *, timed: bool = False) -> Any:
        event = call("cuEventCreate", 0 if timed else api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._resources.callback(releaser("cuEventDestroy", event))
        return event

    def upload(self, address: int, data: tp.Array) -> None:
        """Queue a write of bytes. They have been taken when it returns."""
        for start in range(0, len(data), _STAGE_BYTES):
            piece = data[start : start + _STAGE_BYTES]
            if self._filled + len(piece) > _STAGE_BYTES:
                call("cuEventRecord", self._filling[1], self.main)
                call("cuEventSynchronize", self._draining[1])
                self._filling, self._draining, self._filled = self._draining, self._filling, 0
            stage, offset = self._filling[0], self._filled
            self._filled += len(piece) + -len(piece) % 64
            stage.bytes[offset : offset + len(piece)] = piece
            self.copy(address + start, stage.address + offset, len(piece))

    def download(self, address: int, size: int) -> tp.Array:
        """Wait for the main stream, and return bytes."""
        data = np.empty(size, np.uint8)
        for start in range(0, size, _STAGE_BYTES):
            piece = data[start : start + _STAGE_BYTES]
            self.copy(self._landing.address, address + start, len(piece))
            call("cuStreamSynchronize", self.main)
            piece[:] = self._landing.bytes[: len(piece)]
        return data

    def copy(self, target: int, source: int, size: int) -> None:
        call("cuMemcpyAsync", target, source, size, self.main)

    def copy_beside(self, target: int, source: int, size: int, index: int) -> Ticket:
        """Copy on a stream of its own, after the main stream's work. With no event to spare, wait for the oldest."""
        if not self._spare_events:
            self.wait(self._in_flight[0])
        stream = self._copying[index]
        call("cuEventRecord", self._fork, self.main)
        call("cuStreamWaitEvent", stream, self._fork, 0)
        call("cuMemcpyAsync", target, source, size, stream)
        call("cuEventRecord", self._spare_events[-1], stream)
        self._in_flight.append(Ticket(self._spare_events.pop()))
        return self._in_flight[-1]

    def wait(self, ticket: Ticket) -> None:
        if ticket.event is not None:
            call("cuEventSynchronize", ticket.event)
            self._retire(ticket)

    def is_done(self, ticket: Ticket) -> bool:
        if ticket.event is not None:
            try:
                call("cuEventQuery", ticket.event)
            except DriverError as error:
                if error.status != "CUDA_ERROR_NOT_READY":
                    raise
                return False
            self._retire(ticket)
        return True

    def synchronize(self) -> None:
        """Wait for this device's streams, and for no other user of the context."""
        call("cuStreamSynchronize", self.main)
        while self._in_flight:
            self.wait(self._in_flight[0])

    def _retire(self, ticket: Ticket) -> None:
        self._in_flight.remove(ticket)
        self._spare_events.append(ticket.event)
        ticket.event = None

    def _new_stream(self) -> Any:
        stream = call("cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._resources.callback(releaser("cuStreamDestroy", stream))
        return stream
