"""The requests that the engine has, and how its thread wakes the event loop for them."""

from __future__ import annotations

import asyncio
import threading
import time
from contextlib import suppress

from tokenplane_engine.api import ApiError, Call, Service, parse_json


class Flight:
    """One request. It counts against the limit until the engine is done with it, however slowly it is read."""

    def __init__(self, flights: Flights) -> None:
        self.call: Call | None = None
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.started = time.monotonic()
        self.first_token = self.last_token = 0.0
        self._flights = flights
        self._is_cancelled = False

    async def submit(self, service: Service, route: str, data: bytes) -> Call:
        """Templates, tokenising and grammars take time, so they run on a thread."""
        return await asyncio.to_thread(self._submit, service, route, data)

    def cancel(self) -> None:
        """It also reaches a request that is still being submitted."""
        self._is_cancelled = True
        if self.call:
            self.call.cancel()

    def _submit(self, service: Service, route: str, data: bytes) -> Call:
        self.call = call = service.submit(route, parse_json(data), self._notify)
        if self._is_cancelled:
            call.cancel()
        if call.done():
            self._flights.release(self)
        return call

    def _notify(self) -> None:
        """On the engine's thread, for every token."""
        self.last_token = time.monotonic() - self.started
        self.first_token = self.first_token or self.last_token
        if call := self.call:
            if done := call.done():
                self._flights.release(self)
            if done or call.streamed:
                self._flights.wake(self)


class Flights:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._flights: set[Flight] = set()
        self._lock = threading.Lock()
        self._due: dict[asyncio.AbstractEventLoop, list[Flight]] = {}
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

    def wake(self, flight: Flight) -> None:
        """From any thread. The tokens of one step share one wake-up, which is a system call."""
        with self._lock:
            due = self._due.setdefault(flight.loop, [])
            due.append(flight)
            is_first = len(due) == 1
        if is_first:
            with suppress(RuntimeError):  # The loop has closed.
                flight.loop.call_soon_threadsafe(self._deliver, flight.loop)

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            due = self._due.pop(loop)
        for flight in due:
            flight.news.set()
