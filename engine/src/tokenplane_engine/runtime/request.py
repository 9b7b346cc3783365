"""Defines a request in flight: `Request` is the engine's side, and `RequestHandle` and `Stream` are the caller's."""

from __future__ import annotations

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from tokenplane import TokenplaneError
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.sampler import RowSettings, read_logprobs
from tokenplane_engine.decoding.strategy import Changes, Strategy
from tokenplane_engine.outputs import Logprobs, Piece, RequestOutput
from tokenplane_engine.pictures.picture import Picture
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence

_WAKE_SECONDS = 0.1
"""A signal that comes just as a thread starts to wait does not wake it, so Ctrl-C needs waits that end."""

log = logging.getLogger("tokenplane")


class Outbox:
    """Queues a request's pieces for its readers. None follows the last piece."""

    def __init__(self, notify: Callable[[], object] | None) -> None:
        self._queue: queue.SimpleQueue[Piece | None] = queue.SimpleQueue()
        self._notify = notify
        self.is_read = True
        """Whether anyone will read the pieces. If not, they are dropped, but `notify` is still called."""

    def put(self, piece: Piece | None) -> None:
        """Queue a piece, or None for the end, and call `notify`."""
        if self.is_read or piece is None:
            self._queue.put(piece)
        if notify := self._notify:
            if piece is None:
                self._notify = None  # It often holds the handle, and a cycle would keep the output in memory.
            try:
                notify()
            except Exception as error:
                log.warning("a request's notify failed: %r", error)

    def get(self, timeout: float) -> Piece | None:
        """Return the next piece, or None after the last. Raise `queue.Empty` if nothing comes in time."""
        piece = self._queue.get(timeout=timeout)
        if piece is None:
            self._queue.put(None)  # For the next reader.
        return piece


class Request:
    """Holds the state of one request. Once it is submitted, only the engine's thread changes it."""

    def __init__(
        self,
        text: str | None,
        prompt: TokenSequence,
        strategy: Strategy,
        pieces: Outbox,
        prompt_logprobs: int | None,
        prompt_settings: RowSettings,
    ) -> None:
        self.text = text
        self.token_ids = list(prompt.tokens)
        self.prompt = prompt
        self.adapter = prompt.adapter
        self.pictures: list[Picture] = []
        """The tower must see these before the prompt can run."""
        self.cache_salt = ""
        self.strategy = strategy
        self.sequences: dict[TokenSequence, None] = {}
        """The request's sequences that the engine has and that have not ended, as an ordered set."""
        self.pieces = pieces
        self.done = threading.Event()
        self.outcome: RequestOutput | TokenplaneError | None = None
        self.check_waiter: Callable[[], None] = lambda: None
        """Raises if the calling thread would wait for this request for ever."""
        self._prompt_top_count = prompt_logprobs
        self._prompt_scores: list[Logprobs | None] = [None]
        if prompt_logprobs is not None:
            prompt.logits_from = 0
        self.prompt_settings = prompt_settings
        """What a step computes from the rows that score the prompt."""
        self.completions = self._plain_outputs()
        """The outputs that now need nothing of a step but a token and its log-probabilities."""

    def take(self, entry: BatchEntry, rows: range, results: StepResults, changes: Changes) -> None:
        """Use some of an entry's rows of logits. The first ones score the prompt, and the strategy gets the rest."""
        prompt_rows = entry.prompt_rows
        if prompt_rows:
            for row in range(rows.start, min(rows.stop, prompt_rows)):
                self.prompt.logits_from += 1
                token, count = self.token_ids[self.prompt.logits_from], self._prompt_top_count or 0
                scores = read_logprobs(results, entry.first_output + row, token, count, self.prompt_settings)
                self._prompt_scores.append(scores)
            rows = range(max(0, rows.start - prompt_rows), rows.stop - prompt_rows)
        if rows:
            self.strategy.take(entry, rows, results, changes)
        if not self.completions:
            self.completions = self._plain_outputs()

    @property
    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        """The log-probabilities of the prompt's tokens so far, or None if they were not asked for."""
        return None if self._prompt_top_count is None else self._prompt_scores

    def finish(self, error: TokenplaneError | None = None) -> None:
        """Set the outcome, and wake whoever waits for it.

        Only the first call counts, because a step that the watchdog gave up on may still return.
        """
        if self.outcome is not None:
            return
        self.outcome = error or RequestOutput(
            prompt=self.text,
            prompt_token_ids=self.token_ids,
            prompt_logprobs=self.prompt_logprobs,
            outputs=self.strategy.outputs(),
            num_cached_tokens=self.prompt.cached_tokens or 0,
        )
        self.done.set()
        self.pieces.put(None)

    def next_piece(self) -> Piece | None:
        """Wait for the next piece. Return None after the last."""
        while True:
            with suppress(queue.Empty):
                return self.pieces.get(_WAKE_SECONDS)
            self.check_waiter()

    def wait(self, timeout: float | None = None) -> RequestOutput | TokenplaneError:
        """Wait for the outcome and return it, or raise `TimeoutError`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.done.wait(min(_WAKE_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the request did not finish in {timeout} seconds")
            self.check_waiter()
        assert self.outcome is not None
        return self.outcome

    def _plain_outputs(self) -> Mapping[TokenSequence, Completion]:
        is_scoring = self._prompt_top_count is not None and len(self._prompt_scores) < len(self.token_ids)
        return {} if is_scoring else self.strategy.plain_outputs()


class RequestHandle:
    """Gives access to a submitted request, from any thread. The request runs whether or not anyone reads it."""

    def __init__(self, request: Request, cancel: Callable[[Request], None]) -> None:
        self._request = request
        self._cancel = cancel
        self._process = os.getpid()

    @property
    def prompt_token_ids(self) -> list[int]:
        """The prompt, as token ids."""
        return self._request.token_ids

    @property
    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        """The log-probabilities of the prompt's tokens. They are complete once the first piece has come."""
        return self._request.prompt_logprobs

    @property
    def num_cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache. It is known once the first piece has come."""
        return self._request.prompt.cached_tokens or 0

    def poll(self) -> list[Piece]:
        """Return the pieces that have come and have not been read yet. It never waits, and never raises."""
        pieces = []
        with suppress(queue.Empty):
            while (piece := self._request.pieces.get(0)) is not None:
                pieces.append(piece)
        return pieces

    def __iter__(self) -> Iterator[Piece]:
        """Yield the pieces that have not been read yet, as they come. Raise the request's error if it fails."""
        while (piece := self._request.next_piece()) is not None:
            yield piece
        self.result()

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Wait for the whole output, or raise the request's error or `TimeoutError`."""
        outcome = self._request.wait(timeout)
        if isinstance(outcome, TokenplaneError):
            raise outcome
        return outcome

    def done(self) -> bool:
        """Return whether `result` would return or raise at once. In a forked child it always would."""
        return self._request.done.is_set() or os.getpid() != self._process

    def cancel(self) -> None:
        """Stop the request after the step that is running. `result` then has the output so far."""
        if not self.done():
            self._cancel(self._request)


class Stream:
    """Iterates over a request's pieces. Closing it, dropping it, or Ctrl-C while it waits cancels the request."""

    def __init__(self, handle: RequestHandle) -> None:
        self._handle = handle
        self._pieces = iter(handle)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Piece:
        try:
            return next(self._pieces)
        except BaseException:
            self._handle.cancel()
            raise

    def close(self) -> None:
        """Cancel the request, and wait until its KV cache blocks are free."""
        self._handle.cancel()
        self._pieces = iter(())
        with suppress(TokenplaneError):
            self._handle.result()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._handle.cancel()
