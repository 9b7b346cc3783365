"""The thread that runs the engine. Ctrl-C only reaches the main thread, so it never cuts a step in half."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from tokenplane import TokenplaneError
from tokenplane_engine.engine import Engine, as_tokenplane_error
from tokenplane_engine.request import Request


class Worker:
    """Takes commands between steps, and sleeps when there is no work."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # Orders a command against the end of the thread.
        self._stopped: TokenplaneError | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="tokenplane-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Registered after the device, so it runs before the device closes.

    def submit(self, requests: list[Request]) -> None:
        """The requests join the queue together, so their schedule does not depend on timing."""
        self._send(lambda: self._engine.add(requests))

    def cancel(self, requests: list[Request]) -> None:
        self._inbox.put(lambda: self._engine.cancel(requests))

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` between two steps, and wait for it."""
        outcome: Future[None] = Future()

        def command() -> None:
            try:
                function()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        self._send(command)
        outcome.result()

    def close(self) -> None:
        """Fail what is in flight, close the device, and wait for both."""
        atexit.unregister(self.close)
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, command: Callable[[], None]) -> None:
        if os.getpid() != self._process:
            raise TokenplaneError("an LLM does not survive a fork: make a new one in this process")
        with self._lock:
            if self._stopped is not None:
                raise type(self._stopped)(str(self._stopped))
            self._inbox.put(command)

    def _serve(self) -> None:
        engine, inbox = self._engine, self._inbox
        reason = TokenplaneError("the engine is closed")
        try:
            while True:
                if engine.busy and inbox.empty():
                    engine.step()
                elif command := inbox.get():
                    command()
                else:
                    break
        except BaseException as error:
            reason = as_tokenplane_error(error, "the engine stopped")
        with self._lock:
            self._stopped = reason
        try:
            while not inbox.empty():
                if command := inbox.get():
                    command()
            engine.abandon(reason)
        finally:
            engine.close()
