"""The requests that the engine has, and how its thread wakes the event loop for them."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tokenplane_engine.frontends.openai.bounds import check_containers
from tokenplane_engine.frontends.openai.call import Call
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.schema import parse_json
from tokenplane_engine.frontends.openai.service import Service
from tokenplane_engine.frontends.server.responses import client_gone

_GATHER_SECONDS = 0.005
_MOST_GATHER_SECONDS = 0.1
"""Each write takes a core from the model. So a token waits for more to go with it, a little for each other request
in flight. A first token and an end never wait."""


class Flight:
    """One request. It counts against the limit until the engine is done with it, however slowly it is read."""

    def __init__(self, flights: Flights) -> None:
        self.call: Call | None = None
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.started = time.monotonic()
        self.first_token = self.last_token = 0.0
        self.pieces = 0
        self._flights = flights
        self._is_cancelled = self._has_left = False

    def submit(self, service: Service, route: str, data: bytes, caller: str) -> Call:
        """Start the request. Templates, tokenising and grammars take time, so call it on a thread."""
        self.check_client()
        check_containers(data.decode(errors="replace"))
        self.call = call = service.submit(route, parse_json(data), self._notify, caller=caller)
        if self._is_cancelled:
            call.cancel()
        if call.done():
            self._flights.release(self)
        if self.pieces:  # They came before `call` was set, and so woke no one.
            _call_soon(self.loop, self.news.set)
        return call

    def cancel(self) -> None:
        """It also reaches a request that is still being submitted."""
        self._is_cancelled = True
        if self.call:
            self.call.cancel()

    def leave(self) -> None:
        """Note that the client has gone."""
        self._has_left = True
        self.news.set()

    def check_client(self) -> None:
        if self._has_left:
            raise client_gone()

    async def wait(self) -> None:
        """Wait until the engine has news of the request, or raise if the client leaves."""
        self.check_client()
        await self.news.wait()
        self.news.clear()
        self.check_client()

    def _notify(self) -> None:
        """On the engine's thread, for every token."""
        self.pieces += 1
        self.last_token = time.monotonic() - self.started
        is_first = not self.first_token
        self.first_token = self.first_token or self.last_token
        if call := self.call:
            if done := call.done():
                self._flights.release(self)
            if done or (is_first and call.streamed):
                _call_soon(self.loop, self.news.set)
            elif call.streamed:
                self._flights.wake_shortly(self)


class Flights:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._flights: set[Flight] = set()
        self._lock = threading.Lock()
        self._due: dict[asyncio.AbstractEventLoop, set[Flight]] = {}
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._flights)

    def check_room(self) -> None:
        if self._is_closed:
            raise ApiError(503, "the server is shutting down")
        if len(self._flights) >= self._limit:
            message = f"the queue is full, with {self._limit} requests in flight: try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def admit(self) -> Flight:
        self.check_room()
        self._flights.add(flight := Flight(self))
        return flight

    def release(self, flight: Flight) -> None:
        self._flights.discard(flight)

    def close(self) -> None:
        """Cancel them all, and take no more."""
        self._is_closed = True
        for flight in self._flights.copy():
            flight.cancel()

    def wake_shortly(self, flight: Flight) -> None:
        """From any thread. Those that are due together share one wake-up, which is a system call."""
        loop = flight.loop
        with self._lock:
            is_first = loop not in self._due
            self._due.setdefault(loop, set()).add(flight)
        if is_first:
            delay = min(_GATHER_SECONDS * (len(self._flights) - 1), _MOST_GATHER_SECONDS)
            _call_soon(loop, lambda: loop.call_later(delay, self._deliver, loop))

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            due = self._due.pop(loop)
        for flight in due:
            flight.news.set()


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)
