"""The inputs that wait for a step. Callers take turns, so that a small request never waits for a large one."""

from collections import OrderedDict, deque
from typing import NamedTuple

from tokenplane_engine.runtime.pooling.request import Input, PoolingRequest
from tokenplane_engine.scheduling.sequence import RequestGroup


class Entry(NamedTuple):
    """One input of a request."""

    request: PoolingRequest
    number: int

    @property
    def input(self) -> Input:
        return self.request.inputs[self.number]

    @property
    def length(self) -> int:
        return len(self.input.token_ids)


class InputQueue:
    """Each caller's inputs are first come, first served."""

    def __init__(self) -> None:
        self.size = 0
        self._waiting: OrderedDict[RequestGroup, deque[Entry]] = OrderedDict()

    def add(self, entry: Entry, group: RequestGroup) -> None:
        self._waiting.setdefault(group, deque()).append(entry)
        self.size += 1

    def take(self, max_inputs: int, max_rows: int | None) -> list[Entry]:
        """Take an input from each caller in turn, until one does not fit. That one is the first of the next step."""
        taken: list[Entry] = []
        rows = 0
        while self._waiting and len(taken) < max_inputs:
            group, entries = next(iter(self._waiting.items()))
            entry = entries[0]
            if not entry.request.done.is_set():  # The inputs of a request that has failed are dropped.
                if max_rows is not None and rows + entry.length > max_rows:
                    break
                taken.append(entry)
                rows += entry.length
            entries.popleft()
            self.size -= 1
            if entries:
                self._waiting.move_to_end(group)
            else:
                del self._waiting[group]
        return taken
