"""Continuous batching: first come, first served, with chunked prefill, prefix hits and preemption."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Collection

import attrs

from tokenplane_engine.adapters.holding import Adapters
from tokenplane_engine.scheduling.pages import PagePool
from tokenplane_engine.scheduling.sequence import Chunk, Sequence
from tokenplane_engine.scheduling.state_slots import StateSlots


@attrs.frozen(kw_only=True)
class StepLimits:
    max_sequences: int
    max_rows: int
    """In a step; or, where steps are not mixed, in a chunk."""
    max_outputs: int
    alignment: int = 1
    prefill_fits: Callable[[int, int], bool] | None = None
    """None if a step may mix prefill and decode. Else: whether so many chunks, padded to a length, fit one."""


class Scheduler:
    """A sequence is admitted with its adapter and with pages for all its tokens, and takes more as it needs them.

    When there is none, the youngest gives up its pages and waits at the head of the queue. The oldest is
    never preempted for another, and no one passes the head, so every sequence that fits the pool finishes.
    A running sequence whose tokens are all computed is at rest: it is a beam that waits for its siblings.
    """

    def __init__(
        self,
        pool: PagePool,
        block_size: int,
        limits: StepLimits,
        *,
        prefix_caching: bool,
        adapters: Adapters,
        recomputed_tokens: int = 0,
    ) -> None:
        """The pages of the last `recomputed_tokens` of a prefix hit are not shared."""
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.copies: list[tuple[int, int]] = []
        """Pages to copy before the next step, as (source, target), in order. The caller empties it."""
        self.states = StateSlots(limits.max_sequences)
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._block_size = block_size
        self._limits = limits
        self._prefix_caching = prefix_caching
        self._adapters = adapters
        self._recomputed_pages = -(-recomputed_tokens // block_size)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. The caller has checked that it fits the pool."""
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence, *, spoiled: bool = False) -> list[int]:
        """Drop a sequence and return the pages that became free. `spoiled` ones serve no later prefix."""
        self.waiting.pop(sequence, None)
        if not sequence.pages:
            return []
        self.running.remove(sequence)
        self.states.release(sequence)
        self._adapters.release(sequence.adapter)
        pages, sequence.pages, sequence.computed, sequence.drafted = sequence.pages, [], 0, 0
        for page in pages if spoiled else ():
            self.pool.forget(page)
        return self.pool.release(pages)

    def branch(self, forks: list[tuple[Sequence, Sequence]], ended: Collection[Sequence]) -> None:
        """Add each (parent, child)'s child beside its parent, sharing its pages. Then remove `ended`."""
        room = self._limits.max_sequences - len(self.running) + sum(bool(sequence.pages) for sequence in ended)
        born, late = [], []
        for parent, child in forks:
            if room and parent.pages and self._start(child, parent.pages[: self._pages_for(parent.computed)], 0):
                child.computed = parent.computed
                self.running.insert(self.running.index(parent), child)
                born.append((parent, child))
                room -= 1
            else:
                late.append(child)
        self.states.inherit(born, ended)
        for child in reversed(late):
            self._queue_first(child)
        for sequence in ended:
            self.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. It is empty only when nothing runs or waits, or the next adapter is on its way."""
        while not (chunks := self._plan()) and self.running and self.waiting:
            self._preempt()  # All that runs is at rest, and keeps out what it waits for.
        return chunks

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Give a running sequence room for `length` positions until the next commit, if that preempts no one."""
        pages = self.pool.claim([], max(0, self._pages_for(length) - len(sequence.pages)))
        sequence.pages += pages or ()
        return pages is not None

    def commit(self, chunks: list[Chunk]) -> None:
        """The step has run, and these rows of it are kept."""
        size = self._block_size
        for sequence, start, rows, _, _ in chunks:
            sequence.computed = start + rows
            if self._prefix_caching:
                for page in range(start // size, sequence.computed // size):
                    self.pool.publish(sequence.pages[page], sequence.key(page, size))
            while (len(sequence.pages) - 1) * size >= len(sequence.tokens):
                self.pool.release([sequence.pages.pop()])

    def _plan(self) -> list[Chunk]:
        may_admit = self._grow()
        ready = [sequence for sequence in self.running if sequence.computed < len(sequence.tokens)]
        if self._limits.prefill_fits is None:
            return self._fill(ready, may_admit)
        prefilling = [sequence for sequence in ready if len(sequence.tokens) - sequence.computed > 1]
        return self._fill(prefilling, may_admit) or [Chunk(s, s.computed, 1, 1) for s in ready]

    def _grow(self) -> bool:
        """Give each running sequence a page of its own for its newest token. False if that took a preemption."""
        before, size = self.preemptions, self._block_size
        for sequence in self.running:  # A preemption only shortens the part that is still to come.
            while sequence.pages and sequence.computed < len(sequence.tokens):
                short = len(sequence.pages) * size < len(sequence.tokens)
                if not (short or self.pool.is_shared(sequence.pages[-1])):
                    break
                if not (page := self.pool.claim([], 1)):
                    self._preempt()
                    continue
                if not short:
                    self.copies.append((sequence.pages[-1], page[0]))
                    self.pool.release([sequence.pages.pop()])
                sequence.pages += page
        return self.preemptions == before or not self.running

    def _preempt(self) -> None:
        youngest = self.running[-1]
        at_rest = youngest.computed == len(youngest.tokens)
        self.remove(youngest)
        if not at_rest:
            self._queue_first(youngest)
        self.preemptions += 1

    def _queue_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _fill(self, sequences: list[Sequence], may_admit: bool) -> list[Chunk]:
        """Chunks for `sequences`, then for as many waiting ones as the step has room for."""
        limits, fits = self._limits, self._limits.prefill_fits
        chunks: list[Chunk] = []
        rows, outputs, known = limits.max_rows, limits.max_outputs, len(sequences)
        while rows and outputs:
            sequence = sequences[len(chunks)] if len(chunks) < known else self._admit() if may_admit else None
            if sequence is None:
                break
            start, remaining = sequence.computed, len(sequence.tokens) - sequence.computed
            silent = max(0, sequence.logits_from - start)  # Rows before the first that needs logits.
            count = min(remaining, rows, silent + outputs)
            if count < remaining:
                count -= count % limits.alignment
            if not count or (fits and not fits(len(chunks) + 1, max([count, *(chunk.rows for chunk in chunks)]))):
                break
            chunks.append(Chunk(sequence, start, count, max(0, count - silent)))
            outputs -= chunks[-1].outputs
            rows -= 0 if fits else count
        return chunks

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self._limits.max_sequences:
            return None
        sequence, size = next(iter(self.waiting)), self._block_size
        shared = []
        if self._prefix_caching:
            shared = self.pool.find(sequence.key(page, size) for page in range(sequence.logits_from // size))
            count = max(0, len(shared) - self._recomputed_pages)
            del shared[count - count % (math.lcm(size, self._limits.alignment) // size) :]
        if not self._start(sequence, shared, self._pages_for(len(sequence.tokens)) - len(shared)):
            return None
        del self.waiting[sequence]
        self.running.append(sequence)
        self.states.take(sequence)
        sequence.computed = len(shared) * size
        self.prefix_hit_tokens += sequence.computed
        return sequence

    def _start(self, sequence: Sequence, shared: list[int], count: int) -> bool:
        """Give a sequence its adapter, the `shared` pages and `count` new ones, or nothing."""
        if not self.pool.can_claim(shared, count) or (row := self._adapters.acquire(sequence.adapter)) is None:
            return False
        sequence.adapter_row = row
        sequence.pages = self.pool.claim(shared, count) or []
        return True

    def _pages_for(self, length: int) -> int:
        return -(-length // self._block_size)
