"""The groups between which the engine is shared, and the sequences that wait in each."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenplane_engine.scheduling.sequence import TokenSequence

_LOOKAHEAD = 512
"""How many groups, beyond those that could be running, are considered for a step. It bounds a step's host work."""


class RequestGroup:
    """The sequences of one caller: a request to the server, a batch job, or one call of `generate` or `submit`.

    Within a group they are first come, first served. Only the engine's thread changes it.
    """

    def __init__(self, width: int = 1, *, has_beams: bool = False) -> None:
        self.width = width
        """How many sequences it could run at once."""
        self.has_beams = has_beams
        self.running = 0
        self.waiting: OrderedDict[TokenSequence, None] = OrderedDict()
        self.has_started = False
        self.blocked_at: int | None = None
        """The scheduler's count of admissions when the first waiting sequence was first turned away."""


class GroupQueue:
    """The groups that have a sequence, in the order of their arrival. As a collection, it is the waiting sequences."""

    def __init__(self, max_sequences: int) -> None:
        self._groups: OrderedDict[RequestGroup, None] = OrderedDict()
        self._window = max_sequences + _LOOKAHEAD
        self._waiting = 0

    def __len__(self) -> int:
        return self._waiting

    def __iter__(self) -> Iterator[TokenSequence]:
        for group in self._groups:
            yield from group.waiting

    def front(self) -> list[RequestGroup]:
        """The earliest groups. Every group that has started is among them."""
        return list(itertools.islice(self._groups, self._window))

    def add(self, sequence: TokenSequence, *, first: bool = False) -> None:
        group = sequence.group
        self._groups.setdefault(group)
        group.waiting[sequence] = None
        group.waiting.move_to_end(sequence, last=not first)
        self._waiting += 1

    def discard(self, sequence: TokenSequence) -> None:
        """Take a sequence out of the queue, if it is there. A group with nothing left is forgotten."""
        group = sequence.group
        if sequence in group.waiting:
            del group.waiting[sequence]
            self._waiting -= 1
        if not (group.waiting or group.running):
            self._groups.pop(group, None)
