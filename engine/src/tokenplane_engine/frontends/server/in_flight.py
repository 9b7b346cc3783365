"""Tracks the requests that are in flight, and lets the engine's thread wake the event loop for them."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenplane_engine.frontends.openai.answer import Answer
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.server.request_record import RequestRecord
from tokenplane_engine.frontends.server.responses import client_gone
from tokenplane_engine.frontends.service import Service

_GATHER_SECONDS = 0.005
_MAX_GATHER_SECONDS = 0.1
"""Each write takes a core from the model, so a streamed token waits for others to be sent with it.

It waits `_GATHER_SECONDS` for each other request in flight, up to this limit. A first token and an end never wait.
"""


class InFlightRequest:
    """Links one HTTP request to its call in the engine.

    It counts against the server's limit until the engine is done with it, however slowly its client reads.
    """

    def __init__(self, in_flight: InFlightRequests) -> None:
        self.call: Answer | None = None
        self.wake_up = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.started = time.monotonic()
        self.seconds_to_first_token = 0.0
        self.seconds_to_last_token = 0.0
        self.pieces = 0
        self._in_flight = in_flight
        self._is_cancelled = False
        self._is_disconnected = False

    def submit(self, service: Service, record: RequestRecord, body: Any, caller: str) -> Answer:
        """Start the request. Templates, tokenising and grammars take time, so call it on a thread."""
        record.model = service.chosen_name(record.route, body)
        call = service.submit(record.route, body, self._notify, caller=caller)
        self.call = call
        if self._is_cancelled:
            call.cancel()
        if call.done():
            self._in_flight.release(self)
        if self.pieces:  # They came before `call` was set, and so woke no one.
            _call_soon(self.loop, self.wake_up.set)
        return call

    def cancel(self) -> None:
        """Cancel the request, even if it is still being submitted."""
        self._is_cancelled = True
        if self.call:
            self.call.cancel()

    def note_disconnect(self) -> None:
        """Note that the client has gone."""
        self._is_disconnected = True
        self.wake_up.set()

    def check_client(self) -> None:
        """Raise `ApiError` if the client has gone."""
        if self._is_disconnected:
            raise client_gone()

    async def wait(self) -> None:
        """Wait until the engine has news of the request, or raise if the client leaves."""
        self.check_client()
        await self.wake_up.wait()
        self.wake_up.clear()
        self.check_client()

    def _notify(self) -> None:
        """Note a new piece, and wake the handler if it has something to send. The engine's thread calls it."""
        self.pieces += 1
        self.seconds_to_last_token = time.monotonic() - self.started
        is_first = not self.seconds_to_first_token
        if is_first:
            self.seconds_to_first_token = self.seconds_to_last_token
        call = self.call
        if call is None:
            return
        done = call.done()
        if done:
            self._in_flight.release(self)
        if done or (is_first and call.streamed):
            _call_soon(self.loop, self.wake_up.set)
        elif call.streamed:
            self._in_flight.wake_shortly(self)


class InFlightRequests:
    """Admits requests up to a limit, and batches the wake-ups of those that stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._requests: set[InFlightRequest] = set()
        self._lock = threading.Lock()
        self._due: dict[asyncio.AbstractEventLoop, set[InFlightRequest]] = {}
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._requests)

    def check_room(self) -> None:
        """Raise `ApiError` if the server cannot take another request now."""
        if self._is_closed:
            raise ApiError(503, "the server is shutting down")
        if len(self._requests) >= self._limit:
            message = f"the queue is full, with {self._limit} requests in flight: try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def admit(self) -> InFlightRequest:
        """Take on a new request, or raise `ApiError`."""
        self.check_room()
        request = InFlightRequest(self)
        self._requests.add(request)
        return request

    def release(self, request: InFlightRequest) -> None:
        """Stop counting a request against the limit. A second call does nothing."""
        self._requests.discard(request)

    def close(self) -> None:
        """Cancel every request, and take no more."""
        self._is_closed = True
        for request in self._requests.copy():
            request.cancel()

    def wake_shortly(self, request: InFlightRequest) -> None:
        """Wake a request's handler soon, from any thread. Those that are due together share one system call."""
        loop = request.loop
        with self._lock:
            is_first = loop not in self._due
            self._due.setdefault(loop, set()).add(request)
        if is_first:
            delay = min(_GATHER_SECONDS * (len(self._requests) - 1), _MAX_GATHER_SECONDS)
            _call_soon(loop, lambda: loop.call_later(delay, self._deliver, loop))

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            due = self._due.pop(loop)
        for request in due:
            request.wake_up.set()


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)
