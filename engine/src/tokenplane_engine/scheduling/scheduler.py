"""Continuous batching, with chunked prefill, prefix hits and preemption."""

from __future__ import annotations

import math
from collections.abc import Collection

from tokenplane_engine.caches.block_pool import BlockPool
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.groups import GroupQueue, RequestGroup
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.rows import RowSharing
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.slots import SlotSharing, first_to_preempt
from tokenplane_engine.scheduling.state_slots import StateSlots


class Scheduler:
    """A sequence is admitted with its adapter and with pages for all its tokens, and takes more as it needs them.

    When there is none, another gives up its pages and waits at the head of its group's queue. The oldest sequence is
    never preempted for another, and one that waits is passed only for a time, so all that fit the pool finish.
    A running sequence whose tokens are all computed is a beam that waits for its siblings.
    """

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        limits: StepLimits,
        *,
        prefix_caching: bool,
        adapters: Adapters,
        recomputed_tokens: int = 0,
    ) -> None:
        """The pages of the last `recomputed_tokens` of a prefix hit are not shared."""
        self.pool = pool
        self.running: list[TokenSequence] = []
        """In the order of admission."""
        self.waiting = GroupQueue(limits.max_sequences)
        self.last_tried: TokenSequence | None = None
        """The sequence that `schedule` last tried to admit. If an adapter fails to reach the device, it is its own."""
        self.copies: list[tuple[int, int]] = []
        """Pages to copy before the next step, as (source, target), in order. The caller empties it."""
        self.states = StateSlots(limits.max_sequences)
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._block_size = block_size
        self._limits = limits
        self._prefix_caching = prefix_caching
        self._adapters = adapters
        self._recomputed_pages = self._pages_for(recomputed_tokens)
        self._rows = RowSharing(limits)
        self._slots = SlotSharing(limits)
        self._admissions = 0
        self._not_yet_run: dict[TokenSequence, None] = {}

    def add(self, sequence: TokenSequence) -> None:
        """Queue a sequence. The caller has checked that it fits the pool."""
        self.waiting.add(sequence)

    def remove(self, sequence: TokenSequence, *, spoiled: bool = False) -> list[int]:
        """Drop a sequence and return the pages that became free. `spoiled` ones serve no later prefix."""
        freed = self._stop(sequence, spoiled=spoiled) if sequence.pages else []
        self.waiting.discard(sequence)
        if sequence is self.last_tried:
            self.last_tried = None
        return freed

    def branch(self, forks: list[tuple[TokenSequence, TokenSequence]], ended: Collection[TokenSequence]) -> None:
        """Add each (parent, child)'s child beside its parent, sharing its pages. Then remove `ended`."""
        room = self._limits.max_sequences - len(self.running) + sum(bool(sequence.pages) for sequence in ended)
        born, late = [], []
        for parent, child in forks:
            child.group, child.admitted_at = parent.group, parent.admitted_at
            if room and parent.pages and self._take_adapter(child):
                child.pages = self.pool.claim(parent.pages[: self._pages_for(parent.computed)], 0) or []
                child.computed = parent.computed
                child.group.running += 1
                self.running.insert(self.running.index(parent), child)
                born.append((parent, child))
                room -= 1
            else:
                late.append(child)
        self.states.inherit(born, ended)
        for child in reversed(late):
            self.waiting.add(child, first=True)
        for sequence in ended:
            self.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. It is empty only when nothing runs or waits, or the next adapter is on its way."""
        while not (chunks := self._plan()) and self.running and self.waiting:
            # Every running beam waits for a queued sibling. Preempt one to break the deadlock.
            self._preempt(self.running[-1])
        return chunks

    def reserve(self, sequence: TokenSequence, length: int) -> bool:
        """Give a running sequence room for `length` positions until the next commit, if that preempts no one."""
        pages = self.pool.claim([], max(0, self._pages_for(length) - len(sequence.pages)))
        sequence.pages += pages or ()
        return pages is not None

    def commit(self, chunks: list[Chunk]) -> None:
        """The step has run, and these rows of it are kept."""
        size = self._block_size
        self._rows.record(chunks)
        for sequence, start, rows, _, _ in chunks:
            self._not_yet_run.pop(sequence, None)
            sequence.computed = start + rows
            if self._prefix_caching:
                for page in range(start // size, sequence.computed // size):
                    self.pool.publish(sequence.pages[page], sequence.key(page, size))
            while (len(sequence.pages) - 1) * size >= len(sequence.tokens):
                self.pool.release([sequence.pages.pop()])

    def _plan(self) -> list[Chunk]:
        preemptions = self.preemptions
        self._grow()
        for sequence in self._not_yet_run:
            self._extend_prefix_hit(sequence)
        if self.waiting:
            self._admit(pool_is_short=self.preemptions > preemptions and bool(self.running))
        return self._rows.plan(self.running)

    def _grow(self) -> None:
        """Give each running sequence a page of its own for its newest token."""
        size = self._block_size
        for sequence in list(self.running):
            while sequence.pages and sequence.computed < len(sequence.tokens):
                short = len(sequence.pages) * size < len(sequence.tokens)
                if not (short or self.pool.is_shared(sequence.pages[-1])):
                    break
                if not (page := self.pool.claim([], 1)):
                    self._preempt(first_to_preempt(self.running))
                    continue
                if not short:
                    self.copies.append((sequence.pages[-1], page[0]))
                    self.pool.release([sequence.pages.pop()])
                sequence.pages += page

    def _admit(self, *, pool_is_short: bool) -> None:
        """Start waiting sequences, in turn. Those that do not fit are passed, within limits."""
        longest_passer, adapters_are_full = math.inf, False
        for group in self._slots.turns(self.waiting.front(), self.running, pool_is_short=pool_is_short):
            sequence = next(iter(group.waiting))
            if len(sequence.tokens) > longest_passer or (sequence.adapter and adapters_are_full):
                continue
            if not self._slots.crowds_beams(group, self.running):
                self.last_tried = sequence
                shared = self._cached_prefix(sequence)
                if (victims := self._room_for(sequence, shared)) is None:
                    # Only a much shorter one may pass. Others would fill the pool, and soon be preempted.
                    longest_passer = len(sequence.tokens) // 4
                elif self._take_adapter(sequence):
                    self._start(sequence, shared, victims)
                    continue
                else:
                    adapters_are_full = True
            if not self._may_be_passed(group):
                break

    def _may_be_passed(self, group: RequestGroup) -> bool:
        """Others may pass a group that does not fit, until all that ran when it was first turned away have ended."""
        if group.blocked_at is None:
            group.blocked_at = self._admissions
        return bool(self.running) and self.running[0].admitted_at < group.blocked_at

    def _start(self, sequence: TokenSequence, shared: list[int], victims: list[TokenSequence]) -> None:
        """Preempt `victims`, and give a waiting sequence a slot, the `shared` pages and new ones for the rest."""
        for victim in victims:
            self._preempt(victim)
        sequence.pages = self.pool.claim(shared, self._pages_for(len(sequence.tokens)) - len(shared)) or []
        sequence.computed = len(shared) * self._block_size
        self.prefix_hit_tokens += sequence.computed
        sequence.admitted_at = self._admissions
        self._admissions += 1
        group = sequence.group
        group.running += 1
        group.has_started, group.blocked_at = True, None
        self.waiting.discard(sequence)
        self.running.append(sequence)
        self.states.take(sequence)
        self._not_yet_run[sequence] = None

    def _room_for(self, sequence: TokenSequence, shared: list[int]) -> list[TokenSequence] | None:
        """Return whom to preempt for a waiting sequence's slot and pages. None if all that may go are not enough."""
        count = self._pages_for(len(sequence.tokens)) - len(shared)
        victims: list[TokenSequence] = []
        released: list[int] = []
        more_victims = self._slots.victims(sequence.group, self.running)
        has_slot = len(self.running) < self._limits.max_sequences
        while not ((has_slot or victims) and self.pool.can_claim(shared, count, released)):
            if (victim := next(more_victims, None)) is None:
                return None
            victims.append(victim)
            released += victim.pages
        return victims

    def _take_adapter(self, sequence: TokenSequence) -> bool:
        if (row := self._adapters.acquire(sequence.adapter)) is None:
            return False
        sequence.adapter_row = row
        return True

    def _cached_prefix(self, sequence: TokenSequence) -> list[int]:
        if not self._prefix_caching:
            return []
        size = self._block_size
        pages = self.pool.find(sequence.key(page, size) for page in range(sequence.logits_from // size))
        usable = max(0, len(pages) - self._recomputed_pages)
        pages_per_chunk = math.lcm(size, self._limits.alignment) // size
        return pages[: usable - usable % pages_per_chunk]

    def _extend_prefix_hit(self, sequence: TokenSequence) -> None:
        """Share the pages of its prompt that others have computed since it was admitted."""
        first = sequence.computed // self._block_size
        if shared := self._cached_prefix(sequence)[first:]:
            own = slice(first, first + len(shared))
            self.pool.release(sequence.pages[own])
            sequence.pages[own] = self.pool.claim(shared, 0) or []
            sequence.computed += len(shared) * self._block_size
            self.prefix_hit_tokens += len(shared) * self._block_size

    def _preempt(self, sequence: TokenSequence) -> None:
        if sequence.remaining:  # A beam that waits for its siblings has nothing to compute again.
            self.waiting.add(sequence, first=True)
        self._stop(sequence)
        self.preemptions += 1

    def _stop(self, sequence: TokenSequence, *, spoiled: bool = False) -> list[int]:
        """Take away all that a running sequence holds, and return the pages that became free."""
        self.running.remove(sequence)
        self._not_yet_run.pop(sequence, None)
        sequence.group.running -= 1
        self.states.release(sequence)
        self._adapters.release(sequence.adapter)
        pages, sequence.pages, sequence.computed, sequence.drafted = sequence.pages, [], 0, 0
        for page in pages if spoiled else ():
            self.pool.forget(page)
        return self.pool.release(pages)

    def _pages_for(self, length: int) -> int:
        return math.ceil(length / self._block_size)
