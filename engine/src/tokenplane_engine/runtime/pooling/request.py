"""One call of `embed` or `score`, from its inputs to its vectors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenplane import Array, TokenplaneError
from tokenplane_engine.runtime.request import Outbox

_WAKE_SECONDS = 0.1


class Input(NamedTuple):
    """A text or a pair of texts, as tokens. They are arrays, since a full queue may hold many millions."""

    token_ids: Array
    token_types: Array
    unpooled: int = 0
    """How many of its first tokens are a prompt that is left out of the pooling."""

    @staticmethod
    def of(token_ids: Sequence[int], token_types: Sequence[int], unpooled: int = 0) -> Input:
        return Input(np.array(token_ids, np.int32), np.array(token_types, np.uint8), unpooled)


class PoolingRequest:
    """Holds the state of one request. Once it is submitted, only the engine's thread changes it."""

    def __init__(self, inputs: Sequence[Input], dimensions: int, notify: Callable[[], object] | None) -> None:
        self.inputs = inputs
        self.vectors = np.empty((len(inputs), dimensions), np.float32)
        self.unanswered = len(inputs)
        self.error: TokenplaneError | None = None
        self.done = threading.Event()
        self.check_waiter: Callable[[], None] = lambda: None
        """Raises if the calling thread would wait for ever. The worker sets it."""
        self._outbox = Outbox(notify)
        self._lock = threading.Lock()

    def answer(self, index: int, vector: Array) -> None:
        """Store one input's result. The last one ends the request."""
        self.vectors[index] = vector
        self.unanswered -= 1
        if not self.unanswered:
            self.finish()

    def finish(self, error: TokenplaneError | None = None) -> None:
        """End the request, unless it has ended. The watchdog's thread may call it too."""
        with self._lock:
            if self.done.is_set():
                return
            self.error = error
            self.done.set()
        self._outbox.put(None)


class PoolingHandle:
    """Gives access to a submitted request, from any thread."""

    def __init__(self, request: PoolingRequest, cancel: Callable[[PoolingRequest], None]) -> None:
        self._request = request
        self._cancel = cancel

    @property
    def token_ids(self) -> list[list[int]]:
        """Each input, as the model got it."""
        return [one.token_ids.tolist() for one in self._request.inputs]

    @property
    def token_count(self) -> int:
        return sum(len(one.token_ids) for one in self._request.inputs)

    def done(self) -> bool:
        return self._request.done.is_set()

    def cancel(self) -> None:
        """Stop the request after the step that is running. `result` then raises."""
        if not self.done():
            self._cancel(self._request)

    def result(self) -> Array:
        """Wait, and return a row for each input, or raise the request's error. Ctrl-C cancels the request."""
        request = self._request
        try:
            while not request.done.wait(_WAKE_SECONDS):
                request.check_waiter()
        except BaseException:
            self.cancel()
            raise
        if request.error:
            raise request.error
        return request.vectors
