"""Shares the running batch between request groups: which sequence is admitted next, and which ones make room."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator

from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence


class AdmissionPolicy:
    """A group that runs many sequences gives way to one that runs fewer. No group ever gives up its last.

    Groups of one modest width stay first come, first served, since splitting them would only repeat their prefill.
    """

    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self._modest_width = limits.max_sequences // 4

    def turns(
        self, groups: list[RequestGroup], running: list[TokenSequence], *, pool_is_short: bool
    ) -> Iterator[RequestGroup]:
        """Yield each group that may try to start a sequence. One that then does gets another turn later."""
        most_held = max(group.running for group in groups)
        remaining: defaultdict[RequestGroup, list[int]] = defaultdict(list)
        for sequence in running:
            remaining[sequence.group].append(sequence.remaining)

        def may_try(group: RequestGroup) -> bool:
            batch_has_room = len(running) < self._limits.max_sequences and not pool_is_short
            only_beams_wait = group.running > 0 and not any(remaining[group])
            return bool(group.waiting) and (batch_has_room or only_beams_wait or self._may_take(group, most_held))

        def rank(group: RequestGroup) -> tuple[bool, int]:
            # A new group goes after those that have started, unless it may displace one. Then the smallest go first.
            goes_last = not (group.has_started or self._may_take(group, most_held))
            return goes_last, group.running

        queue = [(rank(group), arrival, group) for arrival, group in enumerate(groups) if may_try(group)]
        heapq.heapify(queue)
        while queue:
            _, arrival, group = heapq.heappop(queue)
            if may_try(group) and self._step_has_room(remaining[group]):
                first = next(iter(group.waiting))
                yield group
                if first not in group.waiting:
                    remaining[group].append(first.remaining)
                    heapq.heappush(queue, (rank(group), arrival, group))

    def crowds_beams(self, group: RequestGroup, running: list[TokenSequence]) -> bool:
        """Whether a new beam search should wait for narrower or equal ones, which already want the whole batch.

        A search that cannot run all its beams computes some of them again at every token.
        """
        if group.has_started or not group.has_beams:
            return False
        widths = [other.width for other in {sequence.group for sequence in running} if other.has_beams]
        return bool(widths) and max(widths) <= group.width and sum(widths) + group.width > self._limits.max_sequences

    def victims(self, group: RequestGroup, running: list[TokenSequence]) -> Iterator[TokenSequence]:
        """Yield the sequences that would make room for one more of `group`'s, each once the last was not enough."""
        others = list(running)
        held = Counter(sequence.group for sequence in running)
        while others:
            victim = max(reversed(others), key=lambda sequence: held[sequence.group])
            if not self._may_take(group, held[victim.group]):
                break
            others.remove(victim)
            held[victim.group] -= 1
            yield victim
        # Beams that all wait for a queued sibling would wait for ever, so they make room for it themselves.
        own = [sequence for sequence in running if sequence.group is group]
        if not any(sequence.remaining for sequence in own):
            yield from reversed(own)

    def _may_take(self, group: RequestGroup, held: int) -> bool:
        """Whether `group` may displace a sequence of a group that runs `held`."""
        return held > group.running + 1 and held > min(group.width, self._modest_width)

    def _step_has_room(self, remaining: list[int]) -> bool:
        """Whether a step would have rows for one more sequence, beside those with so many tokens to compute."""
        if self._limits.prefill_fits is None:
            return sum(remaining) < self._limits.max_rows
        prefills = sum(count > 1 for count in remaining)
        return self._limits.prefill_fits(prefills + 1, 1)


def first_to_preempt(running: list[TokenSequence]) -> TokenSequence:
    """Return the youngest sequence of the groups that run the most."""
    return max(reversed(running), key=lambda sequence: sequence.group.running)
