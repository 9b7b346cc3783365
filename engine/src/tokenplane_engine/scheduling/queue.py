"""The sequences that wait to be admitted, by the group that each belongs to."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence

_LOOKAHEAD = 512
"""How many groups, beyond those that could be running, are considered for a step. It bounds a step's host work."""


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
        """Return the earliest groups. Every group that has started is among them."""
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
