"""The blocks of the attention layers that share one window: their pool, and each sequence's table.

This is bookkeeping on the host. `storage.py` holds the blocks themselves.
"""

import itertools
from collections.abc import Callable, Sequence

from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.caches.block_pool import BlockPool

BlockKeys = Callable[[int], bytes]
"""Returns the prefix key of a sequence's n-th block."""

KEPT_FIRST_WINDOWS = 4
"""Of a long sequence, a windowed group keeps this many windows from its start for later prefixes."""

_stamps = itertools.count(step=1 << 40)


class BlockTable:
    """One sequence's blocks in one group."""

    __slots__ = ("blocks", "first", "likely_hits", "stamp")

    def __init__(self, first: int, blocks: list[int]) -> None:
        self.first = first
        """How many of the sequence's blocks lie behind the window, and are not held."""
        self.blocks = blocks
        """The blocks that follow those, in order."""
        self.likely_hits: Sequence[int] = ()
        """The positions at which later prompts are likely to part from this sequence."""
        self.stamp = next(_stamps)
        """It rises by one for each block that is appended. Any other change takes a new stamp, which is far
        from all that any table has had."""

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def block(self, index: int) -> int:
        """Return the block that holds the sequence's `index`-th run of tokens."""
        return self.blocks[index - self.first]


class BlockGroup:
    """Gives sequences their blocks, and takes back those that a sliding window has left behind."""

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        *,
        window: int | None = None,
        span: int = 0,
        finite: bool = False,
        frugal: bool = False,
    ) -> None:
        """A sequence holds at most `span` blocks of a group that has a `window`.

        `finite` says that the device needs a block's unused positions to hold no NaN.
        `frugal` says that an idle block costs memory, so one that is unlikely to be hit is not kept at all.
        """
        self.pool = pool
        self.window = window
        self.copies: list[tuple[int, int]] = []
        """Blocks to copy before the next step, as (source, target), in order. The engine empties it."""
        self.to_clear: list[int] = []
        """Blocks to fill with zeros before those copies. The engine empties it."""
        self._block_size = block_size
        self._span = span if window else pool.size
        self._finite = finite
        self._frugal = frugal
        self._unchecked: dict[int, BlockTable] = {}  # Released blocks that may hold NaN, and whose they were.

    # Admission

    def longest_hit(self, keys: BlockKeys, limit: int) -> int:
        """Return the most blocks, up to `limit`, that a sequence can skip as far as this group goes."""
        if self.window is None:
            return len(self.pool.find(map(keys, range(limit))))
        # Only the window before the hit's end has to be cached. A gap in it moves that end back to the gap.
        hit = limit
        index = limit - 1
        while index >= self._first_needed(hit * self._block_size):
            if not self.pool.has(keys(index)):
                hit = index
            index -= 1
        return hit

    def can_open(self, keys: BlockKeys, hit: int, length: int, released: Sequence[BlockTable]) -> bool:
        """Whether `open` would succeed once the `released` tables are closed."""
        first, shared = self._cached(keys, hit)
        count = self._wanted(first, length) - len(shared)
        return self.pool.can_claim(shared, count, [block for table in released for block in table.blocks])

    def open(self, keys: BlockKeys, hit: int, length: int) -> BlockTable:
        """Make the table of a sequence of `length` tokens, whose first `hit` blocks are cached."""
        first, shared = self._cached(keys, hit)
        table = BlockTable(first, self.pool.claim(shared, 0) or [])
        extended = self._extend(table, self._wanted(first, length) - len(shared))
        assert extended, "can_open was not asked"
        return table

    def fork(self, table: BlockTable, computed: int) -> BlockTable:
        """Make a table that shares the blocks of the first `computed` tokens."""
        count = ceil_div(computed, self._block_size) - table.first
        forked = BlockTable(table.first, self.pool.claim(table.blocks[:count], 0) or [])
        forked.likely_hits = table.likely_hits
        return forked

    # Each step

    def grow(self, table: BlockTable, length: int) -> bool:
        """Give a sequence of `length` tokens blocks of its own to write to. Returns False if the pool is short."""
        missing = self._wanted(table.first, length) - len(table.blocks)
        if missing > 0:
            return self._extend(table, missing)
        if self.pool.is_shared(shared := table.blocks[-1]):
            if not self._extend(table, 1):
                return False
            del table.blocks[-2]
            table.stamp = next(_stamps)
            self.copies.append((shared, table.blocks[-1]))
            self.pool.release([shared])
        return True

    def reserve(self, table: BlockTable, length: int) -> bool:
        """Make room for `length` positions until the next `commit`, which may be more than the sequence's tokens."""
        return self._extend(table, max(0, ceil_div(length, self._block_size) - table.end))

    def publish(self, table: BlockTable, keys: BlockKeys, filled: range) -> None:
        """Offer the blocks that a step has filled to later prefixes."""
        for index in filled:
            self.pool.publish(table.block(index), keys(index))

    def commit(self, table: BlockTable, computed: int, length: int, prompt_length: int) -> None:
        """Release the blocks that were reserved and not used, and those that are now behind the window."""
        while (table.end - 1) * self._block_size >= length:
            self.pool.release([table.blocks.pop()])
            table.stamp = next(_stamps)
        if self.window is None:
            return
        while table.first < self._first_needed(computed):
            start = table.first * self._block_size
            block = table.blocks.pop(0)
            table.first += 1
            table.stamp = next(_stamps)
            if self._is_likely_hit(table, start):
                self.pool.release([block])
            else:
                self.pool.release_unwanted(block, keep=not self._frugal)
            if self._finite and start < prompt_length:  # Only a generated token's logits are sure to show its NaN.
                self._unchecked[block] = table

    def close(self, table: BlockTable, keys: BlockKeys, *, spoiled: bool = False) -> None:
        """Release a sequence's blocks. If they are `spoiled`, they may hold NaN, and serve no later prefix."""
        if spoiled:
            for block in table.blocks:
                self.pool.forget(block)
            for index in range(table.first):
                self.pool.discard(keys(index))
        freed = self.pool.release(table.blocks)
        if spoiled and self._finite:
            self.to_clear += freed

    def _first_needed(self, position: int) -> int:
        """Return the first block that is kept for a step that starts at `position`. At least one always is."""
        if self.window is None:
            return 0
        return max(0, position - self.window) // self._block_size

    def _is_likely_hit(self, table: BlockTable, start: int) -> bool:
        """Whether a later prefix is likely to need the block that begins at position `start`.

        That is so near the sequence's start, where system prompts are, and in the two windows before a likely hit.
        """
        assert self.window is not None
        if start < KEPT_FIRST_WINDOWS * self.window:
            return True
        return any(hit - 2 * self.window - self._block_size <= start < hit for hit in table.likely_hits)

    def _wanted(self, first: int, length: int) -> int:
        return min(ceil_div(length, self._block_size) - first, self._span)

    def _cached(self, keys: BlockKeys, hit: int) -> tuple[int, list[int]]:
        first = self._first_needed(hit * self._block_size)
        return first, self.pool.find(map(keys, range(first, hit)))

    def _extend(self, table: BlockTable, count: int) -> bool:
        blocks = self.pool.claim([], count)
        if blocks is None:
            return False
        table.blocks += blocks
        table.stamp += len(blocks)
        if self._unchecked:
            self.to_clear += (block for block in blocks if self._unchecked.pop(block, table) is not table)
        return True
