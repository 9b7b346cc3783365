"""The sequences that wait to be admitted, by the group that each belongs to."""

import bisect
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator

from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence

_LOOKAHEAD = 512
"""How many groups, beyond those that could be running, are considered for a step. It bounds a step's host work."""
MAX_OVERTAKES = 8
"""Once so many of a caller's groups have overtaken its oldest by priority, that one goes next."""


class CallerLine:
    """Orders the groups of one caller that have not started, by priority and then by arrival.

    Each brings a place in the queue, and the first group in this order has the earliest of those places. Priority only
    exchanges the places of one caller, so it never moves another caller's group.
    """

    def __init__(self) -> None:
        self.groups: list[RequestGroup] = []
        """In the order in which they are served."""
        self._places: list[int] = []
        self._ranks: dict[RequestGroup, tuple[float, int]] = {}  # Each group's priority, and the place that it brought.
        self._by_arrival: OrderedDict[RequestGroup, None] = OrderedDict()  # Those that may still be overtaken.
        self._overtakes = 0

    def __contains__(self, group: RequestGroup) -> bool:
        return group in self._ranks

    def add(self, group: RequestGroup, priority: float, place: int) -> None:
        """Add a group, with a place that is later than all the others."""
        self._places.append(place)
        self._by_arrival[group] = None
        self._insert(group, priority, place)

    def hasten(self, group: RequestGroup, priority: float) -> None:
        """Give a group this priority, if that is sooner than its own."""
        own_priority, arrival = self._ranks[group]
        if priority < own_priority:
            del self.groups[self._index(group)]
            self._insert(group, priority, arrival)

    def remove(self, group: RequestGroup) -> int:
        """Take out a group that has started or was cancelled. Return the place that it had."""
        index = self._index(group)
        del self.groups[index]
        priority, arrival = self._ranks.pop(group)
        self._by_arrival.pop(group, None)
        if group.has_started and self._by_arrival:
            self._count_overtake(priority, arrival)
        return self._places.pop(index)

    def _count_overtake(self, priority: float, arrival: int) -> None:
        """Note that a group of this rank has started, and move the oldest to the front if it has waited enough."""
        oldest = next(iter(self._by_arrival))
        oldest_priority, oldest_arrival = self._ranks[oldest]
        if arrival > oldest_arrival and priority < oldest_priority:
            self._overtakes += 1
        if self._overtakes == MAX_OVERTAKES:
            self._overtakes = 0
            del self._by_arrival[oldest]
            self.hasten(oldest, -math.inf)

    def _insert(self, group: RequestGroup, priority: float, arrival: int) -> None:
        self._ranks[group] = priority, arrival
        self.groups.insert(self._index(group), group)

    def _index(self, group: RequestGroup) -> int:
        return bisect.bisect_left(self.groups, self._ranks[group], key=self._ranks.__getitem__)


class GroupQueue:
    """The groups that have a sequence, in the order of their places. As a collection, it is the waiting sequences.

    Places are given out in the order of arrival. A group that has started keeps its place until it ends.
    """

    def __init__(self, max_sequences: int) -> None:
        self._holders: OrderedDict[int, RequestGroup | CallerLine] = OrderedDict()  # By place.
        self._started: dict[RequestGroup, int] = {}  # The place of each group that has started.
        self._lines: dict[str, CallerLine] = {}  # By caller.
        self._new_places = itertools.count()
        self._unsorted: set[RequestGroup] = set()
        self._window = max_sequences + _LOOKAHEAD
        self._waiting = 0

    def __len__(self) -> int:
        return self._waiting

    def __iter__(self) -> Iterator[TokenSequence]:
        for group in self._in_order():
            yield from group.waiting

    def front(self) -> list[RequestGroup]:
        """Return the earliest groups, each with its sequences in order. Every group that has started is among them."""
        while self._unsorted:
            group = self._unsorted.pop()
            group.waiting = OrderedDict.fromkeys(sorted(group.waiting, key=lambda sequence: sequence.priority))
        return list(itertools.islice(self._in_order(), self._window))

    def add(self, sequence: TokenSequence, *, first: bool = False) -> None:
        """Queue a sequence. One that goes `first` in its group has run already, and no priority overtakes it."""
        group = sequence.group
        if first:
            sequence.priority = -math.inf
        elif group.waiting and sequence.priority < next(reversed(group.waiting)).priority:
            self._unsorted.add(group)
        group.waiting[sequence] = None
        group.waiting.move_to_end(sequence, last=not first)
        self._waiting += 1
        if not group.has_started:
            self._line_up(group, sequence.priority)
        elif group not in self._started:
            self._settle(group, next(self._new_places))

    def discard(self, sequence: TokenSequence) -> None:
        """Take a sequence out of the queue, if it is there. A group with nothing left is forgotten."""
        group = sequence.group
        if sequence in group.waiting:
            del group.waiting[sequence]
            self._waiting -= 1
        is_over = not (group.waiting or group.running)
        line = self._lines.get(group.caller)
        if line is not None and group in line and (group.has_started or is_over):
            self._settle(group, line.remove(group))
            if not line.groups:
                del self._lines[group.caller]
        if is_over and group in self._started:
            del self._holders[self._started.pop(group)]
            self._unsorted.discard(group)

    def _line_up(self, group: RequestGroup, priority: float) -> None:
        """Put a group in its caller's line. It has the priority of its most urgent sequence."""
        line = self._lines.setdefault(group.caller, CallerLine())
        if group in line:
            line.hasten(group, priority)
        else:
            place = next(self._new_places)
            self._holders[place] = line
            line.add(group, priority, place)

    def _settle(self, group: RequestGroup, place: int) -> None:
        self._holders[place] = group
        self._started[group] = place

    def _in_order(self) -> Iterator[RequestGroup]:
        unserved: dict[CallerLine, Iterator[RequestGroup]] = {}
        for holder in self._holders.values():
            if isinstance(holder, RequestGroup):
                yield holder
                continue
            if holder not in unserved:
                unserved[holder] = iter(holder.groups)
            yield next(unserved[holder])
