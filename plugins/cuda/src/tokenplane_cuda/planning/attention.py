"""Attention, with the paged KV cache or with none, and moves within that cache."""

import math
from functools import partial

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import HALF_TYPES, ints, matrix, pages, pointer, real, record, rows
from tokenplane_cuda.planning.attention_tilings import (
    BOX_SLOTS,
    PANEL_COLUMNS,
    Tiling,
    WgmmaTiling,
    packed_tiling_for,
    tiling_for,
    wgmma_tiling_for,
)
from tokenplane_cuda.planning.attention_trial import trial_step
from tokenplane_cuda.planning.site import COUNTERS, PART_BYTES, Site
from tokenplane_cuda.self_check import Trial, TrialBuffers
from tokenplane_cuda.tensor_maps import TiledTensorMap

_LARGEST_COUNT = 2**30  # Of positions, and of a step's queries: the kernels add two such numbers in 32 bits.


def kv_move(k: kernels.KVMove, site: Site) -> list[Call]:
    (_, kv_heads, block_size, _), pitch = k.key_cache.shape, k.key_cache.handle.layout.pitch
    function, chunks = ("move_int8_slots", pitch // 16) if k.key_cache.dtype == "int8" else ("move_slots", pitch // 8)
    caches, moves = map(pointer, (k.key_cache, k.value_cache)), map(pointer, (k.sources, k.targets))
    arguments = (*caches, *map(ints, (kv_heads, block_size, chunks)), *moves, rows(k.sources.shape[0], k.live))
    grid = (ceil_div(kv_heads * chunks, 32), 2)
    return [Call(unit=Unit("kv_move.cu"), function=function, grid=grid, threads=32, arguments=arguments)]


def paged_attention(k: kernels.PagedAttention, site: Site) -> list[Call]:
    if site.wgmma and (tiling := wgmma_tiling_for(k, site.card)):
        dtype = k.key_cache.dtype
        if site.wgmma.passes(tiling.unit(dtype), partial(_trial, tiling, dtype, site)):
            return [_attend(k, tiling, site)]
    return [_attend(k, tiling_for(k, site.card), site)]


def packed_attention(k: kernels.PackedAttention, site: Site) -> list[Call]:
    dtype, tiling = k.queries.dtype, packed_tiling_for(k)
    if dtype not in HALF_TYPES or {k.keys.dtype, k.values.dtype} != {dtype}:
        raise tp.UnsupportedError("PackedAttention takes queries, keys and values of one 16-bit dtype")
    (count, width), kv_width, sequences = k.queries.shape, k.keys.shape[1], k.starts.shape[0] - 1
    group = width // kv_width
    if max(count * group, sequences) > _LARGEST_COUNT:
        raise tp.UnsupportedError(f"PackedAttention takes up to {_LARGEST_COUNT} queries for a KV head, or sequences")
    attention = record(
        *map(matrix, (k.queries, k.out, None)),
        pointer(None),
        ints(group, k.head_size, _LARGEST_COUNT),
        *map(real, _score_factors(k.scale, None)),
    )
    packing = record(matrix(k.keys), matrix(k.values), pointer(k.starts), ints(sequences, k.causal))
    query_tiles = count * group // tiling.queries + sequences  # Enough for any packing.
    return [
        Call(
            unit=tiling.unit(dtype),
            function=tiling.function,
            grid=(max(1, query_tiles), kv_width // k.head_size),
            threads=tiling.threads,
            shared_bytes=tiling.shared_bytes,
            arguments=(attention, packing),
        )
    ]


def _trial(tiling: WgmmaTiling, dtype: str, site: Site, buffers: TrialBuffers) -> Trial:
    k = trial_step(tiling, dtype, buffers)
    return Trial(wgmma=[_attend(k, tiling, site)], reference=[_attend(k, tiling_for(k, site.card), site)], out=k.out)


def _attend(k: kernels.PagedAttention, tiling: Tiling | WgmmaTiling, site: Site) -> Call:
    (count, width), (_, kv_heads, block_size, head_size) = k.queries.shape, k.key_cache.shape
    (sequences, columns), group = k.batch.table.shape, width // (kv_heads * head_size)
    if max(columns * block_size, count * group) > _LARGEST_COUNT:
        raise tp.UnsupportedError(f"attention takes up to {_LARGEST_COUNT} positions")
    window = min(k.window or _LARGEST_COUNT, _LARGEST_COUNT)
    attention = record(
        *map(matrix, (k.queries, k.out, k.sinks)),
        pointer(k.batch.positions),
        ints(group, head_size, window),
        *map(real, _score_factors(k.scale, k.softcap)),
    )
    if k.batch.use is tp.PageTableUse.DECODE:  # A mask hides nothing here, since a row always sees itself.
        jobs, masks = count * ceil_div(group, tiling.queries), []
    else:
        jobs = count * group // tiling.queries + sequences
        masks = [record(pointer(k.mask), ints(k.mask.shape[1] if k.mask else 0))]
    longest = min(window + count - 1, columns * block_size)
    spare_blocks, sharing = _sharing(tiling, site, jobs=jobs, kv_heads=kv_heads, longest=longest)
    maps = [_cache_maps(k)] if isinstance(tiling, WgmmaTiling) else []
    return Call(
        unit=_unit(k, tiling),
        function=tiling.function,
        grid=((spare_blocks + jobs) * kv_heads,),
        threads=tiling.threads,
        shared_bytes=tiling.shared_bytes,
        arguments=(*maps, attention, pages(k), sharing, *masks),
    )


def _unit(k: kernels.PagedAttention, tiling: Tiling | WgmmaTiling) -> Unit:
    if k.key_cache.dtype != "int8":
        return tiling.unit(k.key_cache.dtype)
    assert isinstance(tiling, Tiling), "wgmma takes only a cache in the queries' dtype"
    return tiling.int8_unit("float16" if k.queries.dtype == "float16" else "bfloat16")


def _sharing(tiling: Tiling | WgmmaTiling, site: Site, *, jobs: int, kv_heads: int, longest: int) -> tuple[int, bytes]:
    """The spare blocks for each KV head, and the `Sharing` of attention_splits.cuh.

    `jobs` is the most tiles of queries for one KV head, and `longest` the most positions that a sequence's rows see.
    """
    full_card = tiling.blocks_per_multiprocessor * site.card.multiprocessors
    wanted_blocks = min(full_card, COUNTERS // 2) // kv_heads  # Each spare block needs a counter.
    most_splits = ceil_div(longest, tiling.keys) // 2  # A split has at least two tiles.
    if min(wanted_blocks, most_splits) < 2:
        return 0, record(site.workspace, ints(0, 0, 0))
    # Under `wanted_blocks` jobs can be over a fair share, and rounding up adds under one block for each.
    spare_blocks = min(wanted_blocks + min(wanted_blocks, jobs) - 1, jobs * most_splits)
    parts = min(site.part_bytes, PART_BYTES) // (kv_heads * 4 * (tiling.head + 4))
    return spare_blocks, record(site.workspace, ints(wanted_blocks, spare_blocks, parts))


def _cache_maps(k: kernels.PagedAttention) -> bytes:
    """The `Maps` of attention_wgmma.cu. Columns past the head size arrive as zeros."""
    *slots, head_size = k.key_cache.shape
    return b"".join(
        TiledTensorMap(
            address=cache.handle.address,
            dtype=cache.dtype,
            shape=(head_size, math.prod(slots)),
            strides=(2, 2 * cache.handle.layout.pitch),
            box=(PANEL_COLUMNS, box_rows),
            swizzle="128b",
            l2_promotion="128b",
        ).encode()
        for cache, box_rows in ((k.key_cache, BOX_SLOTS), (k.value_cache, BOX_SLOTS), (k.value_cache, 1))
    )


def _score_factors(scale: float, softcap: float | None) -> tuple[float, float]:
    """`scale` and `cap_slope` of attention.cuh."""
    cap_slope = 0.0
    # A smaller slope would underflow in float32, and such a cap changes no score under 10^26.
    if softcap is not None and scale / softcap > 1e-30:
        scale, cap_slope = softcap, scale / softcap
    return max(scale * math.log2(math.e), 1e-37), cap_slope
