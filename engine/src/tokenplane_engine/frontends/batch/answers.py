"""Answers entries on one engine, many at a time, and yields their records in the entries' order.

A record is permanent, so a transient fault never gets one. Its request is retried alone, or else the job stops.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from tokenplane import OutOfMemoryError, TokenplaneError
from tokenplane_engine.frontends.batch.entries import Entry, Problem
from tokenplane_engine.frontends.batch.records import Record, make_record
from tokenplane_engine.frontends.openai.answer import Answer
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.service import Service
from tokenplane_engine.llm import LLM, Internals
from tokenplane_engine.running.results import NotFiniteError
from tokenplane_engine.scheduling.sequence import RequestGroup

MAX_HELD_BYTES = 32 << 20
"""The limit on records that wait for an earlier, longer request. Past it, no new request starts."""
RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)
"""The seconds between the tries of a request that fails even alone."""
_WAKE_SECONDS = 0.1  # Ctrl-C needs waits that end.
_RESUME = "Run the same command to resume"


def answer(
    service: Service, job: str, entries: Iterable[Entry], *, cache_is_given: bool = True
) -> Generator[Record, None, None]:
    """Yield the record of each entry, in order.

    A fault that stops the job is raised, and its requests get no record, so that another run answers them.

    `cache_is_given` says that the user set the KV cache's size. Otherwise the size depends on the memory that was free,
    so a request that does not fit is such a fault.
    """
    unread = iter(entries)
    window = _Window(service, job, cache_is_given)
    try:
        while True:
            yield from window.ready()
            if window.can_retry:
                window.retry()
                continue
            entry = next(unread, None) if window.has_room else None
            if entry:
                window.start(entry)
            elif window.empty:
                return
            else:
                window.wake_up.wait(_WAKE_SECONDS)
    finally:
        window.cancel()


def _small_cache_tokens(llm: LLM) -> int | None:
    """Return the tokens that the KV cache holds, if there is one and it is too small for the longest request."""
    if llm.task != "generate":
        return None
    capacity = Internals.of(llm).engine.cache.capacity
    return capacity if capacity + 1 < llm.max_model_len else None


class _Window:
    """Holds the entries that have started, by line number, until their records are yielded."""

    def __init__(self, service: Service, job: str, cache_is_given: bool) -> None:
        self._service = service
        self._job = job
        self._group = RequestGroup()
        self._order: deque[int] = deque()
        self._running: dict[int, tuple[Entry, Answer]] = {}
        self._failed: dict[int, Entry] = {}
        self._finished: dict[int, Record] = {}
        self._held_bytes = 0
        self._pauses: tuple[float, ...] = RETRY_PAUSES
        self._small_cache_tokens = None if cache_is_given else _small_cache_tokens(service.llm)
        self.wake_up = threading.Event()

    @property
    def empty(self) -> bool:
        return not self._order

    @property
    def has_room(self) -> bool:
        # Twice a step's sequences, so that the scheduler always has the next one waiting.
        is_full = len(self._running) >= 2 * self._service.llm.max_num_seqs or self._held_bytes >= MAX_HELD_BYTES
        return not (is_full or self._failed)

    @property
    def can_retry(self) -> bool:
        return bool(self._failed) and not self._running

    def start(self, entry: Entry) -> None:
        self._order.append(entry.line)
        if entry.problem:
            return self._record(entry, entry.problem)
        try:
            self._running[entry.line] = entry, self._submit(entry)
        except ApiError as error:
            self._record_or_retry(entry, error)

    def ready(self) -> Generator[Record, None, None]:
        """Collect the calls that have ended, and yield the records that are next in order."""
        self.wake_up.clear()
        done = [line for line, (_, call) in self._running.items() if call.done()]
        for line in done:
            entry, call = self._running.pop(line)
            self._record_or_retry(entry, self._outcome(call))
        while self._order and self._order[0] in self._finished:
            record = self._finished.pop(self._order.popleft())
            self._held_bytes -= len(record.data)
            yield record

    def retry(self) -> None:
        """Run the earliest failed entry alone, until it has a record or the job must stop."""
        entry = self._failed.pop(min(self._failed))
        pauses = list(self._pauses)
        while True:
            all_stats = [llm.stats() for llm in self._service.engines.values()]
            was_alone = not any(stats.running or stats.waiting for stats in all_stats)  # On Ray it is shared.
            outcome = self._run_and_wait(entry)
            if not self._is_transient(outcome):
                return self._record(entry, outcome)
            if not was_alone:
                time.sleep(_WAKE_SECONDS)
            elif pauses:
                time.sleep(pauses.pop(0))
            elif isinstance(outcome, ApiError) and isinstance(outcome.__cause__, NotFiniteError):
                # The model does this for some prompts, so it is the line's answer. The next one needs no pauses.
                self._pauses = ()
                return self._record(entry, outcome)
            else:
                raise TokenplaneError(f"line {entry.line} keeps failing: {outcome}. {_RESUME}")

    def cancel(self) -> None:
        for _, call in self._running.values():
            call.cancel()

    def _submit(self, entry: Entry) -> Answer:
        return self._service.submit(entry.url, entry.body, notify=self.wake_up.set, group=self._group)

    def _run_and_wait(self, entry: Entry) -> dict[str, Any] | ApiError:
        try:
            call = self._submit(entry)
        except ApiError as error:
            return error
        self._running[entry.line] = entry, call
        while not call.done():
            self.wake_up.wait(_WAKE_SECONDS)
            self.wake_up.clear()
        del self._running[entry.line]
        return self._outcome(call)

    def _outcome(self, call: Answer) -> dict[str, Any] | ApiError:
        try:
            body = call.result()
        except ApiError as error:
            return error
        if self._small_cache_tokens:
            for result in call.results():
                longest = max(len(output.token_ids) for output in result.outputs)
                if len(result.prompt_token_ids) + longest > self._small_cache_tokens:
                    raise self._cache_too_small()
        return body

    def _record_or_retry(self, entry: Entry, outcome: dict[str, Any] | ApiError) -> None:
        if self._is_transient(outcome):
            self._failed[entry.line] = entry
        else:
            self._record(entry, outcome)

    def _is_transient(self, outcome: dict[str, Any] | ApiError) -> bool:
        """Return whether the engine failed, as opposed to refusing the request. Raise a fault that no retry mends."""
        if not isinstance(outcome, ApiError):
            return False
        if self._service.failure:
            raise self._service.failure
        if self._small_cache_tokens and "the KV cache holds" in outcome.message:
            raise self._cache_too_small()
        return outcome.status >= 500

    def _cache_too_small(self) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"a request needs more KV cache than the {self._small_cache_tokens:,} tokens that the free memory gave: "
            "resume with more memory free, or with --kv-cache-memory-bytes, past which requests are refused or cut"
        )

    def _record(self, entry: Entry, outcome: dict[str, Any] | ApiError | Problem) -> None:
        record = make_record(self._job, entry, outcome)
        self._finished[entry.line] = record
        self._held_bytes += len(record.data)
