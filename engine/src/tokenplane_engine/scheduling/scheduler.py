"""Continuous batching: first come, first served, with chunked prefill, prefix hits and preemption."""

import math
from collections import OrderedDict
from collections.abc import Callable

import attrs

from tokenplane_engine.scheduling.pages import PagePool
from tokenplane_engine.scheduling.sequence import Chunk, Sequence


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
    """A sequence is admitted with pages for all its tokens, and then takes one more as it needs it.

    When there is none, the youngest gives up its pages and waits at the head of the queue. The oldest is
    never preempted for another, so every sequence that fits the pool finishes.
    """

    def __init__(self, pool: PagePool, block_size: int, limits: StepLimits, *, prefix_caching: bool) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._block_size = block_size
        self._limits = limits
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. The caller has checked that it fits the pool."""
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence, *, spoiled: bool = False) -> list[int]:
        """Drop a sequence and return the pages that became free. `spoiled` ones serve no later prefix."""
        if sequence in self.waiting:
            del self.waiting[sequence]
            return []
        self.running.remove(sequence)
        pages, sequence.pages, sequence.computed = sequence.pages, [], 0
        for page in pages if spoiled else ():
            self.pool.forget(page)
        return self.pool.release(pages)

    def schedule(self) -> list[Chunk]:
        """The next step. It is empty only when nothing runs or waits."""
        may_admit = self._grow()
        if self._limits.prefill_fits is None:
            return self._fill(self.running, may_admit)
        prefilling = [sequence for sequence in self.running if len(sequence.tokens) - sequence.computed > 1]
        return self._fill(prefilling, may_admit) or [Chunk(s, s.computed, 1, 1) for s in self.running]

    def commit(self, chunks: list[Chunk]) -> None:
        """The step has run."""
        size = self._block_size
        for sequence, start, rows, _ in chunks:
            sequence.computed = start + rows
            if self._prefix_caching:
                for page in range(start // size, sequence.computed // size):
                    self.pool.publish(sequence.pages[page], sequence.key(page, size))

    def _grow(self) -> bool:
        """Give each running sequence room for its newest token. False if that took a preemption."""
        before = self.preemptions
        for sequence in self.running:  # A preemption only shortens the part that is still to come.
            while sequence.pages and len(sequence.pages) * self._block_size < len(sequence.tokens):
                if page := self.pool.claim([], 1):
                    sequence.pages += page
                    continue
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting[youngest] = None
                self.waiting.move_to_end(youngest, last=False)
                self.preemptions += 1
        return self.preemptions == before or not self.running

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
            del shared[len(shared) - len(shared) % (math.lcm(size, self._limits.alignment) // size) :]
        pages = self.pool.claim(shared, -(-len(sequence.tokens) // size) - len(shared))
        if pages is None:
            return None
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.pages, sequence.computed = pages, len(shared) * size
        self.prefix_hit_tokens += sequence.computed
        return sequence
