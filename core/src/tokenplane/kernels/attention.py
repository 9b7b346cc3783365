"""The basic kernels that know positions and pages."""

from collections.abc import Iterator

import attrs

from tokenplane import checks
from tokenplane.buffers import KV_DTYPES, Array, Buffer, Purpose
from tokenplane.kernels.base import Kernel, RowKernel
from tokenplane.paging import PageTableUse


@attrs.frozen(kw_only=True)
class Rope(RowKernel):
    """Rotates each head of `x` by its row's position. `out` may be `x`.

    `cos` and `sin` are [positions, half]. Column i of a head, for i < half, pairs with column i + half:
    (a, b) becomes (a cos - b sin, b cos + a sin). Columns from 2 * half on are copied. A row at position
    -1 is padding, and its output is undefined.
    """

    x: Buffer
    """[rows, heads * head size]."""
    positions: Buffer
    """[rows]: a row of the tables for each, or -1."""
    cos: Buffer
    """[positions, half]. It may be an activation."""
    sin: Buffer
    """[positions, half]. It may be an activation."""
    head_size: int = attrs.field(validator=checks.integer())
    """The columns of one head: at least 2 * half."""

    _in_place = ("x",)

    def _check(self) -> None:
        rows, width = self._expect("x", self.x, None, None)
        length, half = self._expect("cos", self.cos, None, None)
        self._expect("sin", self.sin, length, half)
        self._expect_indices("positions", self.positions, range(-1, length), rows)
        if width % self.head_size or 2 * half > self.head_size:
            self._refuse(f"cannot rotate {half} pairs in each head of {self.head_size} in {self.x}")
        self._expect_rows(rows, width)


@attrs.frozen(kw_only=True)
class PagedBatch:
    """Which sequence and position each row is, and where the sequences' pages are.

    Sequence s owns rows `starts[s]` to `starts[s + 1]`. Its live rows come first, at consecutive
    positions. Every other row is padding and has position -1. Under `PageTableUse.DECODE`, row s is
    sequence s. No sequence writes a block that another one in the step writes, but one may read a
    block that another also reads.
    """

    positions: Buffer
    """int32 [rows]."""
    starts: Buffer
    """int32 [sequences + 1], never falling."""
    table: Buffer
    """int32 [sequences, width], as `fill_page_table` gave it for `use`."""
    use: PageTableUse
    """The use for which the table was filled."""

    @staticmethod
    def spans(positions: Array, starts: Array) -> Iterator[tuple[int, slice, int]]:
        """From the contents of those buffers: (sequence, its live rows, its first position), if it has any."""
        for sequence, (start, stop) in enumerate(zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)):
            if count := int((positions[start:stop] >= 0).sum()):
                yield sequence, slice(start, start + count), int(positions[start])


@attrs.frozen(kw_only=True)
class CacheKernel(Kernel):
    """A kernel over one layer's cache: two buffers of [blocks, KV heads, block size, head size]."""

    key_cache: Buffer
    """[blocks, KV heads, block size, head size]."""
    value_cache: Buffer
    """It has the shape and the dtype of `key_cache`."""

    @property
    def feature(self) -> str:
        return "int8_kv" if self.key_cache.dtype == "int8" else self._feature_with_floats()

    def _feature_with_floats(self) -> str:
        """The feature set that it belongs to if its cache has a float dtype."""
        return "dense"

    def _expect_cache(self) -> tuple[int, ...]:
        paged = (Purpose.PAGED_KV,)
        shape = self._expect("key_cache", self.key_cache, None, None, None, None, dtypes=KV_DTYPES, purposes=paged)
        self._expect("value_cache", self.value_cache, *shape, dtypes=(self.key_cache.dtype,), purposes=paged)
        if self.key_cache is self.value_cache:
            self._refuse("needs keys and values in buffers of their own")
        return shape


@attrs.frozen(kw_only=True)
class PagedKernel(CacheKernel):
    """One that finds its sequences' blocks in a page table."""

    batch: PagedBatch
    """The step's sequences and their page table."""

    def columns(self, first: int, count: int) -> slice:
        """The columns of the table that it uses for a sequence with `count` rows from position `first`."""
        raise NotImplementedError

    def _expect_pages(self, rows: int, prefill_use: PageTableUse) -> tuple[int, int]:
        """Check the cache and the batch, and return the KV heads and the head size."""
        batch, (blocks, kv_heads, block_size, head_size) = self.batch, self._expect_cache()
        if batch.use not in (prefill_use, PageTableUse.DECODE):
            self._refuse(f"needs a table for {prefill_use} or {PageTableUse.DECODE}, not {batch.use}")
        wanted = rows if batch.use is PageTableUse.DECODE else None
        sequences, width = self._expect_indices("table", batch.table, range(-1, blocks), wanted, None)
        self._expect_indices("starts", batch.starts, range(rows + 1), sequences + 1)
        self._expect_indices("positions", batch.positions, range(-1, width * block_size), rows)
        return kv_heads, head_size


@attrs.frozen(kw_only=True)
class KVWrite(PagedKernel):
    """Stores each live row of `keys` and `values` at its position, rounded to the cache's dtype.

    Position p goes to slot `p % block_size` of the block in column `p // block_size`. Under
    `PREFILL_WRITE` the columns count from the block of the sequence's first row. Nothing else changes.
    An int8 cache rounds each head of a row by itself, as `quantize_kv` does.
    """

    keys: Buffer
    """[rows, KV heads * head size]."""
    values: Buffer
    """[rows, KV heads * head size]."""

    _written = ("key_cache", "value_cache")

    def columns(self, first: int, count: int) -> slice:
        size = self.key_cache.shape[2]
        skipped = first // size if self.batch.use is PageTableUse.PREFILL_WRITE else 0
        return slice(first // size - skipped, (first + count - 1) // size + 1 - skipped)

    def _check(self) -> None:
        rows, _ = self._expect("keys", self.keys, None, None)
        kv_heads, head_size = self._expect_pages(rows, PageTableUse.PREFILL_WRITE)
        self._expect("keys", self.keys, rows, kv_heads * head_size)
        self._expect("values", self.values, rows, kv_heads * head_size)


@attrs.frozen(kw_only=True)
class PagedAttention(PagedKernel):
    """`softmax(scale * q @ K.T) @ V` for each live row and head, over the cache, which already holds the step.

    A row at position p sees positions 0 to p of its sequence, or the last `window` of them. Query head h
    reads KV head `h // (heads / KV heads)`. A padding row's output is undefined.
    """

    queries: Buffer
    """[rows, heads * head size], where the heads are a multiple of the KV heads."""
    out: Buffer
    """The result, in the shape of `queries`."""
    scale: float = attrs.field(validator=checks.number(0, above=True))
    """It multiplies each score, and is above 0."""
    window: int | None = attrs.field(default=None, validator=checks.integer(1, 2**31 - 1, optional=True))
    """The most positions that a row sees, with its own. None means all."""
    mask: Buffer | None = None
    """int32 [rows, m], of the `tree` feature set: a row does not see the j-th row of its own sequence in
    this step where `mask[row, j]` is 0. It always sees itself, and columns from m on hide nothing.
    The window counts only what the row sees, so a node of a tree attends as if its ancestors were a chain."""
    softcap: float | None = attrs.field(default=None, validator=checks.number(0, 1e30, above=True, optional=True))
    """Of the `softcap` feature set: each scaled score s becomes `softcap * tanh(s / softcap)`."""
    sinks: Buffer | None = None
    """[heads], of the `sinks` feature set: one more score in each head's softmax, whose value is zero.
    It is neither scaled nor capped."""

    def _feature_with_floats(self) -> str:
        if self.sinks is not None:
            return "sinks"
        if self.softcap is not None:
            return "softcap"
        return "dense" if self.mask is None else "tree"

    def columns(self, first: int, count: int) -> slice:
        size = self.key_cache.shape[2]
        oldest = max(0, first - self.window + 1) if self.window else 0
        return slice(oldest // size, (first + count - 1) // size + 1)

    def _check(self) -> None:
        rows, width = self._expect("queries", self.queries, None, None)
        kv_heads, head_size = self._expect_pages(rows, PageTableUse.PREFILL_READ)
        if width % (kv_heads * head_size):
            self._refuse(f"needs {self.queries} to hold a multiple of {kv_heads} heads of {head_size}")
        self._expect("out", self.out, rows, width)
        if self.mask is not None:
            self._expect("mask", self.mask, rows, None, dtypes=("int32",))
        if self.sinks is not None:
            self._expect("sinks", self.sinks, width // head_size, purposes=(Purpose.CONSTANT,))


@attrs.frozen(kw_only=True)
class KVMove(CacheKernel):
    """For each i below `live[0]`, in order, copies slot `sources[i]` to slot `targets[i]` in both caches.

    A slot's number is `block * block_size + offset`. This makes the accepted path of a tree consecutive.
    """

    sources: Buffer
    """[moves]: the slots to copy from."""
    targets: Buffer
    """[moves]: the slots to copy to."""
    live: Buffer
    """[1]: how many of the moves are made."""

    _written = ("key_cache", "value_cache")

    def _feature_with_floats(self) -> str:
        return "tree"

    def _check(self) -> None:
        blocks, _, block_size, _ = self._expect_cache()
        (moves,) = self._expect_indices("sources", self.sources, range(blocks * block_size), None)
        self._expect_indices("targets", self.targets, range(blocks * block_size), moves)
        self._expect_indices("live", self.live, range(moves + 1), 1)
