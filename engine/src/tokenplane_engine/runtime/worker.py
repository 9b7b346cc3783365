"""Runs the engine on a thread of its own. Ctrl-C only reaches the main thread, so it never cuts a step in half."""

import atexit
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar

from tokenplane import DeviceLostError, TokenplaneError
from tokenplane_engine.runtime.roster import as_tokenplane_error
from tokenplane_engine.scheduling.sequence import RequestGroup

_TICK_SECONDS = 0.25
_CLOSING_SECONDS = 10
"""How long a device that has failed may take to close."""

log = logging.getLogger("tokenplane")


class AnyRequest(Protocol):
    """What the worker needs of a request to generate, to embed or to score."""

    check_waiter: Callable[[], None]

    def finish(self, error: TokenplaneError | None) -> None: ...


Request = TypeVar("Request", bound=AnyRequest)


class AnyEngine(Protocol[Request]):
    """What the worker needs of an engine."""

    @property
    def busy(self) -> bool: ...

    def add(self, requests: list[Request], group: RequestGroup) -> None: ...

    def cancel(self, requests: list[Request]) -> None: ...

    def step(self) -> None: ...

    def abandon(self, error: TokenplaneError) -> None: ...

    def close(self) -> None: ...


class Worker(Generic[Request]):
    """Owns the engine's thread, which runs commands between steps and sleeps when there is no work."""

    def __init__(self, engine: AnyEngine[Request]) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # Orders a command against the end of the thread.
        self._stop_reason: TokenplaneError | None = None
        self.failure: TokenplaneError | None = None
        """What stopped the engine, if it was not asked to stop."""
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()
        # A new object for each step or command, and None while the thread sleeps. The watchdog compares it.
        self._current_task: object = None
        self._stuck = False
        self._ended = threading.Event()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="tokenplane-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Registered after the device, so it runs before the device closes.

    def submit(self, requests: list[Request], group: RequestGroup) -> None:
        """Add requests to the engine. They join the queue together, so their schedule does not depend on timing."""
        for request in requests:
            request.check_waiter = self.check_waiter
        self._send(lambda: self._engine.add(requests, group), requests)

    def check_waiter(self) -> None:
        """Raise if the calling thread would wait for the engine for ever."""
        self._check_process()
        if threading.current_thread() is self._thread:
            raise TokenplaneError("notify runs on the engine's thread, so it cannot wait for the engine: use submit")

    def cancel(self, requests: list[Request]) -> None:
        """Cancel requests after the step that is running, without waiting for that."""
        self._inbox.put(lambda: self._engine.cancel(requests))

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` between two steps, and wait for it."""
        self.check_waiter()
        outcome: Future[None] = Future()

        def command() -> None:
            try:
                function()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        self._send(command)
        outcome.result()

    def supervise(self, on_failure: Callable[[TokenplaneError], object], step_timeout: float) -> None:
        """Start a watchdog, which calls `on_failure` if the engine fails or a step outlasts `step_timeout` seconds."""
        threading.Thread(
            target=self._watch, args=(on_failure, step_timeout), name="tokenplane-watchdog", daemon=True
        ).start()

    def close(self) -> None:
        """Fail what is in flight, close the device, and wait for both."""
        atexit.unregister(self.close)
        self._inbox.put(None)
        if threading.current_thread() is self._thread:
            return
        while self._thread.is_alive() and not self.failure:
            self._thread.join(_TICK_SECONDS)
        self._thread.join(0 if self._stuck else _CLOSING_SECONDS)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise TokenplaneError("an LLM does not survive a fork: make a new one in this process")

    def _send(self, command: Callable[[], None], requests: Iterable[Request] = ()) -> None:
        self._check_process()
        with self._lock:
            if self._stop_reason is not None:
                raise type(self._stop_reason)(str(self._stop_reason))
            self._requests.update(requests)
            self._inbox.put(command)

    def _watch(self, on_failure: Callable[[TokenplaneError], object], step_timeout: float) -> None:
        # It counts its own ticks, not the clock's, so that a process that was suspended is not taken for stuck.
        tick = min(_TICK_SECONDS, step_timeout)
        last_task = None
        waited = 0.0
        while not self._ended.wait(tick):
            task = self._current_task
            if task is not None and task is last_task:
                waited += tick
            else:
                waited = 0.0
            last_task = task
            if waited >= step_timeout:
                self._give_up(DeviceLostError(f"a step took more than the limit of {step_timeout:g} seconds"))
        if self.failure:
            on_failure(self.failure)

    def _give_up(self, error: TokenplaneError) -> None:
        """End every request from the watchdog's thread, because the engine's thread may never return."""
        with self._lock:
            self._stuck = True
            self.failure = self.failure or error
            self._stop_reason = self.failure
            requests = list(self._requests)
        for request in requests:
            request.finish(self._stop_reason)
        self._inbox.put(None)
        self._ended.set()

    def _serve(self) -> None:
        try:
            self._run_until_closed()
        except BaseException as error:
            self.failure = self.failure or as_tokenplane_error(error, "the engine stopped")
        self._shut_down()

    def _run_until_closed(self) -> None:
        """Run commands as they come, and steps while there is none. The command None ends the loop."""
        engine = self._engine
        inbox = self._inbox
        while True:
            self._current_task = None
            command = engine.step if engine.busy and inbox.empty() else inbox.get()
            if command is None:
                return
            self._current_task = object()
            command()

    def _shut_down(self) -> None:
        """Refuse new commands, run those that are queued, fail the requests in flight, and close the engine."""
        with self._lock:
            reason = self.failure or TokenplaneError("the engine is closed")
            self._stop_reason = reason
        try:
            while not self._inbox.empty():
                if command := self._inbox.get():
                    command()
            self._engine.abandon(reason)
        finally:
            self._ended.set()
            try:
                self._engine.close()
            except Exception as error:  # All else has been released, and no caller is left to tell.
                log.warning("%s", as_tokenplane_error(error, "the device did not close cleanly"))
