"""Shares the running batch between request groups: which sequence is admitted next, and which ones make room."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator

from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence


class AdmissionPolicy:
    """Decides which request group starts a sequence next, and which running sequences are preempted for it.

    A group that runs many sequences gives way to one that runs fewer, but never gives up its last sequence.
    Small groups of equal width stay first come, first served, since splitting them would only repeat their prefill.
    """

    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self._small_group_width = limits.max_sequences // 4

    def turns(
        self, groups: list[RequestGroup], running: list[TokenSequence], *, pool_is_short: bool
    ) -> Iterator[RequestGroup]:
        """Yield each group that may try to start a sequence. A group that starts one gets another turn later.

        The caller appends to `running` between turns.
        """
        most_running = max([group.running for group in groups])
        is_full = pool_is_short or len(running) >= self._limits.max_sequences
        # For each group that has started and waits, the tokens that each of its running sequences has yet to compute.
        remaining: defaultdict[RequestGroup, list[int]] = defaultdict(list)
        if started := {group for group in groups if group.running and group.waiting}:
            for sequence in running:
                if sequence.group in started:
                    remaining[sequence.group].append(len(sequence.tokens) - sequence.computed)
        elif is_full and most_running <= 1:
            return  # No group has a sequence to spare.

        def may_try(group: RequestGroup) -> bool:
            if not group.waiting:
                return False
            batch_has_room = len(running) < self._limits.max_sequences and not pool_is_short
            beams_wait_for_sibling = group.running > 0 and not any(remaining[group])
            return batch_has_room or beams_wait_for_sibling or self._may_preempt(group, most_running)

        def rank(group: RequestGroup) -> tuple[bool, int]:
            # A new group goes after those that have started, unless it may preempt one. Then the smallest go first.
            goes_last = not (group.has_started or self._may_preempt(group, most_running))
            return goes_last, group.running

        queue = [
            (rank(group), arrival, group) for arrival, group in enumerate(groups) if group.waiting and may_try(group)
        ]
        heapq.heapify(queue)
        while queue:
            _, arrival, group = heapq.heappop(queue)
            if may_try(group) and self._step_has_room(remaining[group]):
                first = next(iter(group.waiting))
                yield group
                if first not in group.waiting:  # The caller has started it.
                    remaining[group].append(first.remaining)
                    heapq.heappush(queue, (rank(group), arrival, group))

    def crowds_beams(self, group: RequestGroup, running: list[TokenSequence]) -> bool:
        """Return whether a new beam search should wait, because it and the running ones would overflow the batch.

        A search that cannot run all its beams recomputes some of them at every token. It never waits for a wider one.
        """
        if group.has_started or not group.has_beams:
            return False
        running_groups = {sequence.group for sequence in running}
        widths = [other.width for other in running_groups if other.has_beams]
        if not widths or max(widths) > group.width:
            return False
        return sum(widths) + group.width > self._limits.max_sequences

    def victims(self, group: RequestGroup, running: list[TokenSequence]) -> Iterator[TokenSequence]:
        """Yield the sequences that may be preempted for one more of `group`'s. The caller stops once it has room."""
        candidates = list(running)
        running_counts = Counter(sequence.group for sequence in running)
        while candidates:
            victim = max(reversed(candidates), key=lambda sequence: running_counts[sequence.group])
            if not self._may_preempt(group, running_counts[victim.group]):
                break
            candidates.remove(victim)
            running_counts[victim.group] -= 1
            yield victim
        # If every running beam of the group waits for a queued sibling, preempt its own beams to break the deadlock.
        siblings = [sequence for sequence in running if sequence.group is group]
        if not any(sequence.remaining for sequence in siblings):
            yield from reversed(siblings)

    def _may_preempt(self, group: RequestGroup, other_running: int) -> bool:
        """Return whether `group` may preempt a sequence of a group that runs `other_running` sequences."""
        return other_running > group.running + 1 and other_running > min(group.width, self._small_group_width)

    def _step_has_room(self, remaining: list[int]) -> bool:
        """Return whether a step has rows for one more sequence, beside those with `remaining` tokens to compute."""
        if self._limits.prefill_fits is None:
            return sum(remaining) < self._limits.max_rows
        prefills = sum(count > 1 for count in remaining)
        return self._limits.prefill_fits(prefills + 1, 1)


def first_to_preempt(running: list[TokenSequence]) -> TokenSequence:
    """Return the most recently admitted sequence of the groups that run the most sequences."""
    return max(reversed(running), key=lambda sequence: sequence.group.running)
