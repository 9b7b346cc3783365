"""A paged cache and the batches over it, laid out as the backend declares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tokenplane as tp
from tokenplane import Array, Buffer, PageTableUse, Purpose, kernels
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.rules import expect

FINITE_POISON = 1000.0


class Span(NamedTuple):
    """One sequence's part of a step. With no rows it is a padding sequence."""

    blocks: list[int]
    first: int
    rows: int


IDLE = Span([], 0, 0)


def head_size_near(capabilities: tp.Capabilities, wanted: int) -> int:
    return min(capabilities.head_sizes or (wanted,), key=lambda size: abs(size - wanted))


def block_size_near(capabilities: tp.Capabilities, wanted: int) -> int:
    multiple, alignment = capabilities.block_size_multiple, capabilities.chunk_alignment
    if capabilities.whole_page_writes:
        sizes = [size for size in range(multiple, alignment + 1, multiple) if alignment % size == 0]
        return min((size for size in sizes if size >= wanted), default=sizes[-1])
    return wanted + -wanted % multiple


def padded(size: int, buckets: Sequence[int] | None) -> int:
    """The smallest declared bucket that holds `size`."""
    return min((bucket for bucket in buckets or () if bucket >= size), default=size)


def filled_table(device: tp.Device, request: tp.PageTableRequest, spare: range) -> Array:
    """The backend's table for `request`, checked entry by entry."""
    table, size = device.fill_page_table(request), request.layout.block_size
    writes = request.use is PageTableUse.PREFILL_WRITE
    is_padding = (table == -1) | (table == 0) | ((table >= spare.start) & (table < spare.stop))
    for row, (first, length) in enumerate(zip(request.first_positions.tolist(), request.lengths.tolist(), strict=True)):
        start = first if writes else 0
        own = request.blocks[row, start // size : (length - 1) // size + 1 if length > start else 0]
        wrong = np.flatnonzero(np.append(table[row, : len(own)] != own, ~is_padding[row, len(own) :]))
        if len(wrong):
            column = wrong[0]
            found = f"row {row} of the {request.use.value} table, for positions {first} to {length}, "
            found += f"has {table[row, column]} in column {column}"
            expect(column < len(own), "padding is -1, 0 or a spare block, never a stale id", found)
            expect(False, "a table's row starts with the blocks of its use", f"{found}; expected {own[column]}")
    return table


class PoolShape:
    """The shape of one layer's cache, and of its tables. A subclass allocates `keys` and `values`."""

    keys: Buffer
    values: Buffer

    def __init__(
        self,
        rig: Rig,
        blocks: int,
        *,
        block_size: int | None = None,
        kv_heads: int = 2,
        head_size: int | None = None,
        dtype: str | None = None,
        max_chunk: int = 128,
        table_width: int | None = None,
    ) -> None:
        """`table_width` is the most blocks that one sequence can own. None: all."""
        self.rig, capabilities = rig, rig.capabilities
        self.block_size = size = block_size or capabilities.default_block_size
        self.kv_heads, self.head_size = kv_heads, head_size or head_size_near(capabilities, 64)
        self.capacity = (table_width or blocks) * size
        self.page = (kv_heads, size, self.head_size)
        self.dtype = dtype or capabilities.kv_dtypes[0]
        self.poison = FINITE_POISON if capabilities.finite_kv else np.nan
        rig.device.free(rig.allocate(tp.BufferSpec(shape=(1, *self.page), dtype=self.dtype, purpose=Purpose.PAGED_KV)))
        geometry = tp.PageGeometry(
            block_size=size,
            model_max_sequence_length=self.capacity,
            physical_num_blocks=blocks,
            max_prefill_chunk_size=padded(max_chunk, capabilities.prefill_lengths),
        )
        self.layout = rig.device.resolve_page_layout(geometry)
        self.spare = range(blocks, blocks + rig.device.spare_blocks(geometry, self.layout))


class Pool(PoolShape):
    """One layer's cache. Every slot that no sequence has filled is poisoned."""

    def __init__(self, rig: Rig, blocks: int, *, shard_axis: int | None = None, **shape: Any) -> None:
        super().__init__(rig, blocks, **shape)
        poison = np.full((self.spare.stop, *self.page), self.poison)
        self.keys, self.values, _ = (
            rig.buffer(poison, Purpose.PAGED_KV, self.dtype, name=name, shard_axis=shard_axis)
            for name in ("key cache", "value cache", "the next layer's cache")
        )
        for cache in (self.keys, self.values):  # A backend may send its padding to the spare blocks.
            rig.note(cache, poison[blocks:], blocks, slack=np.inf)
        # The last and the first block are taken first, since stray writes favour them.
        self._free = [*rig.rng.permutation(np.arange(1, blocks - 1)).tolist(), *{0, blocks - 1}]

    def span(self, first: int, rows: int, keys: Array | None = None, values: Array | None = None) -> Span:
        """A sequence on scattered blocks. Its positions hold `keys` and `values`, [positions, KV heads, head size]."""
        blocks = [self._free.pop() for _ in range(-(-(first + rows) // self.block_size))]
        for cache, data in ((self.keys, keys), (self.values, values)):
            if data is not None and len(data):
                positions, whole = np.arange(len(data)), self.rig.contents(cache)[: self.spare.start].copy()
                whole[np.array(blocks)[positions // self.block_size], :, positions % self.block_size] = data
                self.rig.write(cache, whole)
        return Span(blocks, first, rows)

    def random(self, positions: int, scale: float = 1.0) -> Array:
        return self.rig.normal(positions, self.kv_heads, self.head_size, scale=scale)

    def filled(self, first: int, rows: int, stored: int) -> Span:
        """A sequence whose first `stored` positions hold random keys and values."""
        return self.span(first, rows, self.random(stored), self.random(stored))


class RowLayout:
    """The rows of one padded shape, laid out as the backend declares."""

    def __init__(self, rig: Rig, counts: Sequence[int], longest: int, *, decode: bool) -> None:
        """`counts` are the most rows that each sequence will have, and positions are below `longest`."""
        self._rig, capabilities = rig, rig.capabilities
        self.sequences = padded(len(counts), capabilities.decode_batch_sizes) if decode else len(counts)
        if decode:
            self._share = 1
        elif capabilities.mixed_steps:
            self._share = 0
        else:
            aligned = max(counts) + -max(counts) % capabilities.chunk_alignment
            self._share = padded(aligned, capabilities.prefill_lengths)
        self.rows = self._share * self.sequences or padded(rig.rows(sum(counts) + 2), capabilities.prefill_lengths)
        self.positions = rig.indices(np.full(self.rows, -1), range(-1, longest), "positions")
        self.live = rig.live(0, self.rows)
        self.starts = rig.indices(np.zeros(self.sequences + 1), range(self.rows + 1), "starts")

    def place(self, chunks: Sequence[tuple[int, int]]) -> None:
        """Write the positions for each sequence's (first position, rows). Sequences past those are idle."""
        chunks = [*chunks, *[(0, 0)] * (self.sequences - len(chunks))]
        starts = np.cumsum([0, *(self._share or rows for _, rows in chunks)])
        positions = np.full(self.rows, -1)
        for start, (first, rows) in zip(starts, chunks, strict=False):
            positions[start : start + rows] = range(first, first + rows)
        self._rig.write(self.positions, positions)
        self._rig.write(self.starts, starts)
        self._rig.write(self.live, [np.flatnonzero(positions >= 0).max(initial=-1) + 1])

    def live_rows(self) -> Array:
        return np.flatnonzero(self._rig.contents(self.positions) >= 0)

    def activations(self, data: Array, name: str, shard_axis: int | None = None) -> Buffer:
        """A buffer with `data` in the live rows, and NaN in the padding."""
        whole = np.full((self.rows, data[0].size if len(data) else data.shape[1]), np.nan)
        whole[self.live_rows()] = data.reshape(len(data), whole.shape[1])
        return self._rig.buffer(whole, name=name, shard_axis=shard_axis)


class Batch(RowLayout):
    """The input buffers of one padded shape, which `load` fills again and again."""

    def __init__(self, pool: PoolShape, counts: Sequence[int], *, decode: bool) -> None:
        super().__init__(pool.rig, counts, pool.capacity, decode=decode)
        self._pool = pool
        self.write = self._batch(PageTableUse.DECODE if decode else PageTableUse.PREFILL_WRITE)
        self.read = self.write if decode else self._batch(PageTableUse.PREFILL_READ)

    def load(self, spans: Sequence[Span]) -> None:
        rig, pool = self._rig, self._pool
        spans = [*spans, *[IDLE] * (self.sequences - len(spans))]
        self.place([(span.first, span.rows) for span in spans])
        # Past a sequence's own blocks are stale ids, as a careless caller would leave them.
        blocks = rig.rng.integers(0, pool.spare.start, (self.sequences, pool.layout.raw_capacity_width), np.int32)
        for sequence, span in enumerate(spans):
            blocks[sequence, : len(span.blocks)] = span.blocks
        for batch in dict.fromkeys((self.write, self.read)):
            request = tp.PageTableRequest(
                use=batch.use,
                layout=pool.layout,
                blocks=blocks,
                first_positions=np.array([span.first for span in spans], np.int32),
                lengths=np.array([span.first + span.rows for span in spans], np.int32),
            )
            rig.write(batch.table, filled_table(rig.device, request, pool.spare))

    def kv_write(self, keys: Buffer, values: Buffer) -> kernels.KVWrite:
        pool = self._pool
        return kernels.KVWrite(keys=keys, values=values, key_cache=pool.keys, value_cache=pool.values, batch=self.write)

    def attention(
        self,
        queries: Buffer,
        out: Buffer | None = None,
        *,
        scale: float | None = None,
        **fields: Any,
    ) -> kernels.PagedAttention:
        pool = self._pool
        return kernels.PagedAttention(
            queries=queries,
            out=out or self._rig.output(*queries.shape),
            key_cache=pool.keys,
            value_cache=pool.values,
            batch=self.read,
            scale=scale or pool.head_size**-0.5,
            **fields,
        )

    def _batch(self, use: PageTableUse) -> kernels.PagedBatch:
        empty = np.zeros((self.sequences, self._pool.layout.width(use)))
        table = self._rig.indices(empty, range(-1, self._pool.spare.stop), f"{use.value} table")
        return kernels.PagedBatch(positions=self.positions, starts=self.starts, table=table, use=use)


def fitted(capabilities: tp.Capabilities, chunks: Sequence[tuple[int, int]], *, decode: bool) -> list[tuple[int, int]]:
    """(first position, rows) for each sequence, moved and cut until the step is one that the backend declares."""
    most_rows = capabilities.max_rows or 1 << 30
    chunks = chunks[: capabilities.max_sequences]
    if decode:
        return list(chunks[: min(most_rows, max(capabilities.decode_batch_sizes or [most_rows]))])
    chunks, alignment = chunks[: capabilities.max_prefill_sequences], capabilities.chunk_alignment
    lengths = [length for length in capabilities.prefill_lengths or () if length <= most_rows]
    longest = max(lengths, default=most_rows - most_rows % alignment)
    chunks = [(first + -first % alignment, min(rows, longest)) for first, rows in chunks]
    if capabilities.mixed_steps:
        totals = np.cumsum([rows for _, rows in chunks])
        return [chunk for chunk, total in zip(chunks, totals, strict=True) if total <= longest]
    most = max(rows for _, rows in chunks)
    return chunks[: most_rows // padded(most + -most % alignment, lengths)]


def blocks_for(chunks: Sequence[tuple[int, int]], block_size: int) -> int:
    """Enough for those sequences, with a few left over to stay poisoned."""
    return sum(-(-(first + rows) // block_size) for first, rows in chunks) + 3
