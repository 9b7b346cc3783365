"""The kernels over pages, at any shape."""

import math
from collections.abc import Sequence
from functools import partial

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import Array, Buffer, Purpose, kernels
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import (
    QUERY_LEAD,
    UNMARKED_LENGTH,
    edge_rows,
    float_kv_dtypes,
    narrowest_first,
    noise,
    rows_to_reach,
    unmarked_key_lead,
)
from tokenplane_conformance.envelope.kernel_run import Staged, kernel_subject
from tokenplane_conformance.envelope.row_kernels import HEAD_SIZE, OFFSET, head_size, rotary_tables
from tokenplane_conformance.envelope.steps import Chunk, both_grouped, draw_chunks, step_dimensions
from tokenplane_conformance.envelope.subject import Dimension, Shape, Subject
from tokenplane_conformance.harness.pages import Batch, PoolShape, Span
from tokenplane_conformance.harness.rig import Rig

_JUDGED_SCORES = 1 << 17  # For the longest sequence, the oracle judges as many rows as have this many scores.
_SOFTCAP = 30.0  # A lower cap would give weight back to the positions that are to have none.


class SparsePool(PoolShape):
    """A cache of which only the blocks that a kernel should touch are written and checked."""

    def __init__(self, rig: Rig, shape: Shape, owned: Sequence[int], feature: str, max_chunk: int = 128) -> None:
        """`owned` is the number of blocks of each sequence."""
        size = block_size(rig, shape)
        width = max(owned)
        page = (shape["kv_heads"], size, head_size(rig, shape))
        far = rows_to_reach(shape["offset"], *page)
        super().__init__(
            rig,
            max(shape["blocks"], far, sum(owned)),
            block_size=size,
            kv_heads=shape["kv_heads"],
            head_size=page[2],
            dtype=_cache_dtype(rig, shape, feature),
            max_chunk=max_chunk,
            table_width=width,
        )
        ids = edge_rows(self.spare.start, sum(owned))
        rig.rng.shuffle(ids[2:])
        self.blocks: list[Array] = np.split(ids[::-1], np.cumsum(owned)[:-1])
        """Each sequence's own. The last sequence ends in the pool's last block."""

    def fill(self, blocks: Array, keys: Array, values: Array) -> None:
        """Allocate the caches, with those pages in `blocks`. Padding may name block 0 or a spare one."""
        rows = np.unique(np.concatenate([blocks, [0], np.arange(self.spare.start, self.spare.stop)]))
        caches = []
        for name, pages in (("key cache", keys), ("value cache", values)):
            spec = tp.BufferSpec(shape=(self.spare.stop, *self.page), dtype=self.dtype, purpose=Purpose.PAGED_KV)
            data = np.full((len(rows), *self.page), self.poison, spec.numpy_dtype)
            data[np.searchsorted(rows, blocks)] = pages
            caches.append(self.rig.sparse(attrs.evolve(spec, name=name), rows, data))
            if self.spare:  # A backend may send its padding to the spare blocks.
                self.rig.note(caches[-1], data[-len(self.spare) :], self.spare.start, slack=np.inf)
        self.keys, self.values = caches

    def random_pages(self, count: int) -> Array:
        return noise(self.rig, count, *self.page, dtype="float32" if self.dtype == "int8" else self.dtype)


def _cache_dtype(rig: Rig, shape: Shape, feature: str) -> str:
    if feature == "int8_kv":
        return "int8"
    dtypes = float_kv_dtypes(rig)
    return shape.choose("kv_dtype", narrowest_first(dtypes) if shape["offset"] else dtypes)


def block_size(rig: Rig, shape: Shape) -> int:
    return shape["block_size"] or rig.capabilities.default_block_size


def reaching_the_ends(rig: Rig, shape: Shape) -> Shape:
    """The shape with a context that uses a wide table's last column, and a large block's last slot."""
    if width := shape["table_width"]:
        size = shape["block_size"] or rig.capabilities.block_size_multiple  # Real tables are widest with the smallest.
        return shape.at_least(block_size=size, context=width * size)
    return shape.at_least(context=2 * shape["block_size"]) if shape["block_size"] > shape["context"] else shape


def _pool_for(rig: Rig, shape: Shape, chunks: Sequence[Chunk], feature: str) -> SparsePool:
    owned = [math.ceil((first + rows) / block_size(rig, shape)) for first, rows in chunks]
    return SparsePool(rig, shape, owned, feature, max_chunk=max(128, *(rows for _, rows in chunks)))


def _load(pool: SparsePool, chunks: Sequence[Chunk], *, decode: bool) -> Batch:
    batch = Batch(pool, [rows for _, rows in chunks], decode=decode)
    batch.load([Span(blocks.tolist(), *chunk) for blocks, chunk in zip(pool.blocks, chunks, strict=True)])
    return batch


def _new_rows(batch: Batch, pool: SparsePool, heads: int, name: str) -> Buffer:
    return batch.activations(noise(pool.rig, len(batch.live_rows()), heads * pool.head_size), name)


def _stage_write(rig: Rig, shape: Shape, feature: str, *, decode: bool) -> tuple[SparsePool, Batch, kernels.KVWrite]:
    shape = reaching_the_ends(rig, shape)
    chunks = draw_chunks(rig, shape, decode=decode)
    pool = _pool_for(rig, shape, chunks, feature)
    written = np.concatenate(
        [own[first // pool.block_size :] for own, (first, _) in zip(pool.blocks, chunks, strict=True)]
    )
    pool.fill(written, pool.random_pages(len(written)), pool.random_pages(len(written)))
    batch = _load(pool, chunks, decode=decode)
    return pool, batch, batch.kv_write(*(_new_rows(batch, pool, pool.kv_heads, name) for name in ("keys", "values")))


def kv_write(rig: Rig, shape: Shape, *, decode: bool, feature: str = "dense") -> Staged:
    _, _, write = _stage_write(rig, shape, feature, decode=decode)
    return Staged(write)


def rope_kv_write(rig: Rig, shape: Shape, *, decode: bool) -> Staged:
    shape = both_grouped(shape, "kv_heads")
    pool, batch, write = _stage_write(rig, shape, "dense", decode=decode)
    tables = rotary_tables(rig, rig.contents(batch.positions), pool.capacity, pool.head_size // 2)
    queries, keys = (
        kernels.Rope(x=x, out=x, positions=batch.positions, head_size=pool.head_size, live=batch.live, **tables)
        for x in (_new_rows(batch, pool, pool.kv_heads * shape["group"], "queries"), write.keys)
    )
    return Staged(kernels.RopeKVWrite(queries=queries, keys=keys, write=write))


def attention(rig: Rig, shape: Shape, *, decode: bool, feature: str = "dense") -> Staged:
    window, nodes = shape["window"], shape.sizes.get("mask_width", 0)
    shape = reaching_the_ends(rig, both_grouped(shape, "kv_heads").at_least(context=window and window + 20))
    if nodes:  # Two more rows: the mask's last column hides its node from one of them.
        shape = shape.at_least(chunk=nodes + 2)
    chunks = draw_chunks(rig, shape, decode=decode)
    pool, (first, rows) = _pool_for(rig, shape, chunks, feature), chunks[-1]
    owned = np.concatenate(pool.blocks)
    keys, values = pool.random_pages(len(owned)), pool.random_pages(len(owned))
    length = first + rows
    if length > UNMARKED_LENGTH:
        oldest = length - window if window else 0
        marked = [oldest - 1, oldest, first + nodes - 1, length - 1, *ranges.powers_of_two(length - 1)]
        _mark(rig, keys[-len(pool.blocks[-1]) :], np.clip(marked, 0, length - 1), length - oldest)
    pool.fill(owned, keys, values)

    batch = _load(pool, chunks, decode=decode)
    live = batch.live_rows()
    queries = noise(rig, len(live), pool.kv_heads * shape["group"], pool.head_size)
    queries[..., 0] = QUERY_LEAD
    mask = _mask(rig, batch.rows, nodes) if nodes else None
    kernel = batch.attention(
        batch.activations(queries, "queries"),
        window=window or None,
        mask=mask,
        softcap=_SOFTCAP if feature == "softcap" else None,
        sinks=rig.constant(rig.rng.uniform(2, 4, queries.shape[1:2])) if feature == "sinks" else None,
    )

    # The first row tells the oracle where the sequence starts, and the last two are past every edge.
    count = max(0, _JUDGED_SCORES // length - 2)
    skipped = rig.rng.permutation(live[-rows:][1:-2])[count:]
    positions = rig.contents(batch.positions).copy()
    positions[skipped] = -1
    return Staged(kernel, {batch.positions: positions}, live) if len(skipped) else Staged(kernel)


def _mark(rig: Rig, keys: Array, positions: Array, seen: int) -> None:
    """Give each of those positions as much weight as all the others together."""
    _, _, size, head_size = keys.shape
    keys[..., 0] = unmarked_key_lead(rig, seen, head_size)
    keys[positions // size, :, positions % size] = 0


def _mask(rig: Rig, rows: int, columns: int) -> Buffer:
    mask = rig.rng.integers(0, 2, (rows, columns), np.int32)
    mask[:, -1] = np.arange(rows) % 2
    return rig.buffer(mask, Purpose.INPUT, "int32", name="mask")


def kv_move(rig: Rig, shape: Shape, feature: str = "tree") -> Staged:
    """No slot is the target of two moves. The pool's last slot is read and written."""
    moves, size = shape["moves"], block_size(rig, shape)
    pool = SparsePool(rig, shape, [2 * math.ceil(moves / size) + 1], feature)
    (blocks,) = pool.blocks
    pool.fill(blocks, pool.random_pages(len(blocks)), pool.random_pages(len(blocks)))
    slots = (blocks[:, None] * size + np.arange(size)).ravel()
    sources, targets = rig.rng.permutation(slots[:-1])[: 2 * moves].reshape(2, moves)
    sources[0] = slots[-1]
    if moves > 2:  # The last move needs the first one to be done.
        targets[1], sources[-1] = slots[-1], targets[0]
    every_slot = range(pool.spare.start * size)
    kernel = kernels.KVMove(
        key_cache=pool.keys,
        value_cache=pool.values,
        sources=rig.indices(sources, every_slot, "sources"),
        targets=rig.indices(targets, every_slot, "targets"),
        live=rig.live(moves, moves),
    )
    return Staged(kernel)


CACHE = {
    "blocks": Dimension(ranges.BLOCKS, 1),
    "block_size": Dimension(ranges.BLOCK_SIZE, 0),
    "kv_heads": Dimension(ranges.HEADS, 1),
    "head_size": HEAD_SIZE,
    "offset": OFFSET,
}
_MOVES = {"moves": Dimension(ranges.MOVES, 4), **CACHE}
_INT8_LAYOUT = ("block_size", "head_size", "offset")  # What decides where an integer and its scale lie.


def _subjects(phase: str) -> list[Subject]:
    decode = phase == "decode"
    write = {**step_dimensions(decode=decode), "table_width": Dimension(ranges.TABLE_WIDTH, 0), **CACHE}
    grouped = {**write, "group": Dimension(ranges.HEADS, 1)}  # The query heads of each KV head.
    attend = {**grouped, "window": Dimension(ranges.WINDOW, 0)}
    heads = {"kv_heads": 8, "head_size": 128}
    wide = {"sequences": 72, **heads} if decode else {"chunk": 544, **heads}
    grouped_heads = {"sequences": 3, "context": 300, "group": 8, **heads} | ({} if decode else {"chunk": 40})
    crowded = {"sequences": 72, "context": 2**15 + 2}
    latent = {"sequences": 2, "context": 130, "group": 128, "head_size": 576} | ({} if decode else {"chunk": 5})
    subjects = [
        kernel_subject(f"KVWrite_{phase}", partial(kv_write, decode=decode), write, real_steps=[wide]),
        kernel_subject(f"RopeKVWrite_{phase}", partial(rope_kv_write, decode=decode), grouped, real_steps=[wide]),
        kernel_subject(
            f"PagedAttention_{phase}",
            partial(attention, decode=decode),
            attend,
            swept=[name for name in attend if decode or name != "table_width"],
            real_steps=[grouped_heads, crowded, latent],
        ),
    ]
    # A long context is split in decode, where each part must be capped, and the sink counted once.
    context = ["context"] if decode else []
    for feature, own in (("softcap", context), ("sinks", [*context, "kv_heads", "group"])):
        stage = partial(attention, decode=decode, feature=feature)
        subjects.append(kernel_subject(f"PagedAttention_{feature}_{phase}", stage, attend, feature=feature, swept=own))
    if decode:
        stage = partial(kv_write, decode=True, feature="int8_kv")
        subjects.append(kernel_subject("KVWrite_int8_kv", stage, write, feature="int8_kv", swept=_INT8_LAYOUT))
    stage, own = partial(attention, decode=decode, feature="int8_kv"), [*context, *_INT8_LAYOUT]
    subjects.append(kernel_subject(f"PagedAttention_int8_kv_{phase}", stage, attend, feature="int8_kv", swept=own))
    if not decode:
        tree = {**attend, "mask_width": Dimension(ranges.TREE_NODES, 2)}
        # A step with a mask never holds a long prefill.
        swept = ("sequences", "context", "blocks", "offset", "mask_width")
        stage = partial(attention, decode=False)
        subjects.append(kernel_subject("PagedAttention_tree", stage, tree, feature="tree", swept=swept))
    return subjects


SUBJECTS = [
    *_subjects("decode"),
    *_subjects("prefill"),
    kernel_subject("KVMove", kv_move, _MOVES, feature="tree"),
    kernel_subject("KVMove_int8_kv", partial(kv_move, feature="int8_kv"), _MOVES, feature="int8_kv", swept=["offset"]),
]
