"""Continuous batching, with chunked prefill, prefix hits and preemption."""

from __future__ import annotations

import math
from collections.abc import Collection

from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.admission import AdmissionPolicy, first_to_preempt
from tokenplane_engine.scheduling.allocator import CacheAllocator, PrefixHit
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.queue import GroupQueue
from tokenplane_engine.scheduling.rows import RowSharing
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence


class Scheduler:
    """Decides which sequences run, and which of their tokens each step computes.

    A sequence is admitted with its adapter and with the blocks for its prompt, and takes more as it needs them.
    When there is none, another gives up its blocks and waits at the head of its group's queue. The oldest sequence is
    never preempted for another, and one that waits is passed only for a time, so all that fit the cache finish.
    A running sequence whose tokens are all computed is a beam that waits for its siblings.
    """

    def __init__(
        self, allocator: CacheAllocator, limits: StepLimits, adapters: Adapters, short_context: int | None = None
    ) -> None:
        """A sequence that grows past `short_context` is computed again from its start, with other rotations."""
        self._short_context = short_context or math.inf
        self.allocator = allocator
        self.running: list[TokenSequence] = []
        """In the order of admission."""
        self.waiting = GroupQueue(limits.max_sequences)
        self.last_tried: TokenSequence | None = None
        """The sequence that `schedule` last tried to admit. If an adapter fails to reach the device, it is its own."""
        self.preemptions = 0
        self._limits = limits
        self._adapters = adapters
        self._rows = RowSharing(limits)
        self._admission = AdmissionPolicy(limits)
        self._admissions = 0
        self._not_yet_run: dict[TokenSequence, None] = {}

    def add(self, sequence: TokenSequence) -> None:
        """Queue a sequence. The caller has checked that it fits the pool."""
        self.waiting.add(sequence)

    def remove(self, sequence: TokenSequence, *, spoiled: bool = False) -> None:
        """Drop a sequence. Nothing that a `spoiled` one computed serves a later prefix."""
        if sequence.is_running:
            self._stop(sequence, spoiled=spoiled)
        elif spoiled and sequence.tokens[-1] < 0:  # It gave up its blocks before its last step's results were read.
            self.allocator.forget(sequence)
        self.waiting.discard(sequence)
        if sequence is self.last_tried:
            self.last_tried = None

    def branch(self, forks: list[tuple[TokenSequence, TokenSequence]], ended: Collection[TokenSequence]) -> None:
        """Add each (parent, child)'s child beside its parent, sharing its blocks. Then remove `ended`."""
        room = self._limits.max_sequences - len(self.running) + sum(sequence.is_running for sequence in ended)
        started, queued = [], []
        for parent, child in forks:
            child.group = parent.group
            child.admitted_at = parent.admitted_at
            if room and parent.is_running and self._take_adapter(child):
                self.allocator.fork(parent, child)
                child.group.running += 1
                self.running.insert(self.running.index(parent), child)
                started.append((parent, child))
                room -= 1
            else:
                queued.append(child)
        self.allocator.pass_states(started, ended)
        for child in reversed(queued):
            self.waiting.add(child, first=True)
        for sequence in ended:
            self.remove(sequence)

    def schedule(self) -> Schedule:
        """Return the next step. It is empty only when nothing runs or waits, or the next adapter is on its way."""
        while not (schedule := self._plan()).sequences and self.running and self.waiting:
            # Every running beam waits for a queued sibling. Preempt one to break the deadlock.
            self._preempt(self.running[-1])
        return schedule

    def repeats(self, schedule: Schedule) -> int:
        """Return how many more steps would be just like `schedule`, which is committed, one position further each.

        Until it adds or removes a sequence, the caller may run them with no `schedule`. It must `commit` the last.
        For the others, it need only advance `computed`.
        """
        if schedule.others or self.waiting or len(schedule.decodes) != len(self.running):
            return 0
        steps = min(map(self.allocator.steps_in_same_blocks, self.running), default=0)
        if self._short_context < math.inf:
            short = [self._short_context - sequence.computed for sequence in self.running if not sequence.is_long]
            steps = int(min([steps, *short]))
        return max(0, steps)

    def commit(self, schedule: Schedule) -> None:
        """Record that a step has run, and that these rows of it are kept."""
        self._rows.record(schedule)
        if self._not_yet_run:
            for sequence in self._not_yet_run.keys() & schedule.sequences:
                del self._not_yet_run[sequence]
                if sequence.cached_tokens is None:
                    sequence.cached_tokens = sequence.computed
        self.allocator.commit(schedule)

    def _plan(self) -> Schedule:
        if self._short_context < math.inf:
            for sequence in [sequence for sequence in self.running if self._outgrows_short_context(sequence)]:
                self._preempt(sequence)
        preemptions = self.preemptions
        self._grow()
        for sequence in self._not_yet_run:
            self.allocator.extend_hit(sequence)
        if self.waiting:
            self._admit(pool_is_short=self.preemptions > preemptions and bool(self.running))
        return self._rows.plan(self.running)

    def _grow(self) -> None:
        """Give each running sequence blocks for its next tokens, and preempt others if there are none."""
        for sequence in [sequence for sequence in self.running if len(sequence.tokens) > sequence.chunk_end]:
            while sequence.is_running and sequence.remaining and not self.allocator.grow(sequence):
                self._preempt(first_to_preempt(self.running))

    def _admit(self, *, pool_is_short: bool) -> None:
        """Start waiting sequences, in turn. Those that do not fit are passed, within limits."""
        longest_passer = math.inf
        adapters_are_full = False
        for group in self._admission.turns(self.waiting.front(), self.running, pool_is_short=pool_is_short):
            sequence = next(iter(group.waiting))
            if len(sequence.tokens) > longest_passer or (sequence.adapter and adapters_are_full):
                continue
            if not self._admission.crowds_beams(group, self.running):
                self.last_tried = sequence
                if self._outgrows_short_context(sequence):
                    sequence.become_long()
                hit = self.allocator.find_hit(sequence)
                if (victims := self._victims_for(sequence, hit)) is None:
                    # Only a much shorter one may pass. Others would fill the pool, and soon be preempted.
                    longest_passer = len(sequence.tokens) // 4
                elif self._take_adapter(sequence):
                    self._start(sequence, hit, victims)
                    continue
                else:
                    adapters_are_full = True
            if not self._may_be_passed(group):
                break

    def _outgrows_short_context(self, sequence: TokenSequence) -> bool:
        return len(sequence.tokens) > self._short_context and not sequence.is_long

    def _may_be_passed(self, group: RequestGroup) -> bool:
        """Others may pass a group that does not fit, until all that ran when it was first turned away have ended."""
        if group.blocked_at is None:
            group.blocked_at = self._admissions
        return bool(self.running) and self.running[0].admitted_at < group.blocked_at

    def _start(self, sequence: TokenSequence, hit: PrefixHit, victims: list[TokenSequence]) -> None:
        """Preempt `victims`, and move a waiting sequence into the running batch."""
        for victim in victims:
            self._preempt(victim)
        self.allocator.start(sequence, hit)
        sequence.admitted_at = self._admissions
        self._admissions += 1
        group = sequence.group
        group.running += 1
        group.has_started = True
        group.blocked_at = None
        self.waiting.discard(sequence)
        self.running.append(sequence)
        self._not_yet_run[sequence] = None

    def _victims_for(self, sequence: TokenSequence, hit: PrefixHit) -> list[TokenSequence] | None:
        """Return whom to preempt so that a waiting sequence can start. None if all that may go are not enough."""
        victims: list[TokenSequence] = []
        candidates = self._admission.victims(sequence.group, self.running)
        batch_has_room = len(self.running) < self._limits.max_sequences
        while not ((batch_has_room or victims) and self.allocator.has_room(sequence, hit, victims)):
            if (victim := next(candidates, None)) is None:
                return None
            victims.append(victim)
        return victims

    def _take_adapter(self, sequence: TokenSequence) -> bool:
        if (row := self._adapters.acquire(sequence.adapter)) is None:
            return False
        sequence.adapter_row = row
        return True

    def _preempt(self, sequence: TokenSequence) -> None:
        if sequence.remaining:  # A beam that waits for its siblings has nothing to compute again.
            self.waiting.add(sequence, first=True)
        self._stop(sequence)
        self.preemptions += 1

    def _stop(self, sequence: TokenSequence, *, spoiled: bool = False) -> None:
        """Take away all that a running sequence holds."""
        self.running.remove(sequence)
        if not self.running:
            self._rows.forget()
        self._not_yet_run.pop(sequence, None)
        sequence.group.running -= 1
        self._adapters.release(sequence.adapter)
        self.allocator.stop(sequence, spoiled=spoiled)
