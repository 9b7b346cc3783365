"""Answers entries on one engine, many at a time, and gives the records in the entries' order."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

import attrs

from tokenplane_engine.api.call import Call
from tokenplane_engine.api.errors import ApiError
from tokenplane_engine.api.service import Service
from tokenplane_engine.batch.entries import Entry, Problem
from tokenplane_engine.batch.records import Record, make_record

MAX_HELD_BYTES = 32 << 20
"""Of records that wait for an earlier, longer request. Past it, no new request starts."""
_WAKE_SECONDS = 0.1  # Ctrl-C needs waits that end.


def answer(service: Service, job: str, entries: Iterable[Entry]) -> Generator[Record, None, None]:
    """An engine that stops is raised, and its requests get no record, so that another run answers them."""
    unread, window = iter(entries), _Window(service, job)
    try:
        while True:
            yield from window.ready()
            if window.has_room and (entry := next(unread, None)):
                window.start(entry)
            elif window.empty:
                return
            else:
                window.news.wait(_WAKE_SECONDS)
    finally:
        window.cancel()


class _Window:
    """The entries that have started, and whose records have not left."""

    def __init__(self, service: Service, job: str) -> None:
        self._service, self._job = service, job
        self._order: deque[int] = deque()
        self._running: dict[int, tuple[Entry, Call]] = {}
        self._finished: dict[int, Record] = {}
        self._held_bytes = 0
        self.news = threading.Event()

    @property
    def empty(self) -> bool:
        return not self._order

    @property
    def has_room(self) -> bool:
        # Twice a step's sequences, so that the scheduler always has the next one waiting.
        return len(self._running) < 2 * self._service.llm.max_num_seqs and self._held_bytes < MAX_HELD_BYTES

    def start(self, entry: Entry) -> None:
        self._order.append(entry.line)
        if entry.problem:
            return self._finish(entry, entry.problem)
        try:
            call = self._service.submit(entry.url, entry.body, notify=self.news.set)
            self._running[entry.line] = attrs.evolve(entry, body=None), call
        except ApiError as error:
            self._finish(entry, error)

    def ready(self) -> Generator[Record, None, None]:
        self.news.clear()
        for line in [line for line, (_, call) in self._running.items() if call.done()]:
            entry, call = self._running.pop(line)
            try:
                self._finish(entry, call.result())
            except ApiError as error:
                self._finish(entry, error)
        while self._order and self._order[0] in self._finished:
            record = self._finished.pop(self._order.popleft())
            self._held_bytes -= len(record.data)
            yield record

    def cancel(self) -> None:
        for _, call in self._running.values():
            call.cancel()

    def _finish(self, entry: Entry, outcome: dict[str, Any] | ApiError | Problem) -> None:
        if isinstance(outcome, ApiError) and self._service.failure:
            raise self._service.failure
        self._finished[entry.line] = record = make_record(self._job, entry, outcome)
        self._held_bytes += len(record.data)
