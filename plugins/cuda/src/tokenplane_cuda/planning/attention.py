"""The kernels that know positions and pages."""

import math

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning.arguments import HALF_TYPES, ints, matrix, pages, pointer, real, record, rows
from tokenplane_cuda.planning.site import Site

TILE_KEYS = {64: 64, 128: 64, 256: 32}
"""For each size that a head is padded to."""
_LARGEST_COUNT = 2**30  # Of positions, and of a step's queries: the kernels add two such numbers in 32 bits.
_MOST_SPLITS = 64
_ROPE_THREADS = 128


def attention_unit(phase: str, dtype: str, head: int) -> Unit:
    return Unit.of(f"attention_{phase}.cu", HALF=HALF_TYPES[dtype], HEAD=head, KEYS=TILE_KEYS[head])


def rope(k: kernels.Rope, site: Site) -> list[Call]:
    return [_rotate_and_write(k, None, k.positions, k.head_size)]


def kv_write(k: kernels.KVWrite, site: Site) -> list[Call]:
    return [_rotate_and_write(None, k, k.batch.positions, k.key_cache.shape[3])]


def rope_kv_write(k: kernels.RopeKVWrite, site: Site) -> list[Call]:
    return [_rotate_and_write(k.queries, k.write, k.queries.positions, k.queries.head_size)]


def kv_move(k: kernels.KVMove, site: Site) -> list[Call]:
    (_, kv_heads, block_size, _), chunks = k.key_cache.shape, k.key_cache.handle.layout.pitch // 8
    caches, moves = map(pointer, (k.key_cache, k.value_cache)), map(pointer, (k.sources, k.targets))
    arguments = (*caches, *map(ints, (kv_heads, block_size, chunks)), *moves, rows(k.sources.shape[0], k.live))
    grid = (-(-kv_heads * chunks // 32), 2)
    return [Call(unit=Unit("kv_move.cu"), function="move_slots", grid=grid, threads=32, arguments=arguments)]


def paged_attention(k: kernels.PagedAttention, site: Site) -> list[Call]:
    (count, width), (_, kv_heads, block_size, head_size) = k.queries.shape, k.key_cache.shape
    (sequences, columns), group = k.batch.table.shape, width // (kv_heads * head_size)
    head = next((size for size in TILE_KEYS if size >= head_size), None)
    if head is None or max(columns * block_size, count * group) > _LARGEST_COUNT:
        raise tp.UnsupportedError(f"attention takes heads of up to {max(TILE_KEYS)}, and {_LARGEST_COUNT} positions")
    keys, window = TILE_KEYS[head], min(k.window or _LARGEST_COUNT, _LARGEST_COUNT)
    attention = record(
        matrix(k.queries),
        matrix(k.out),
        pointer(k.batch.positions),
        ints(group, head_size, window),
        real(max(k.scale * math.log2(math.e), 1e-37)),
    )
    grid: tuple[int, ...]
    if k.batch.use is tp.PageTableUse.DECODE:  # A mask hides nothing here, since a row always sees itself.
        phase, queries, threads, last = "decode", 16, 2 * keys, site.workspace
        head_tiles = kv_heads * -(-group // 16)
        useful = -(-min(window, columns * block_size) // (2 * keys))
        splits = site.splits(count * head_tiles, most=min(useful, _MOST_SPLITS), part_bytes=16 * 4 * (head + 4))
        grid = (count, head_tiles, splits)
    else:
        phase, queries, threads = "prefill", 64, 128
        last = record(pointer(k.mask), ints(k.mask.shape[1] if k.mask else 0))
        grid = (count * group // queries + sequences, kv_heads)
    return [
        Call(
            unit=attention_unit(phase, k.key_cache.dtype, head),
            function=f"attend_{phase}",
            grid=grid,
            threads=threads,
            shared_bytes=(4 * keys + queries) * 2 * head + 1024,
            arguments=(attention, pages(k), last),
        )
    ]


def _rotate_and_write(
    rope: kernels.Rope | None, write: kernels.KVWrite | None, positions: tp.Buffer, size: int
) -> Call:
    (count,), half = positions.shape, rope.cos.shape[1] if rope else 0
    query_heads, kv_heads = rope.x.shape[1] // size if rope else 0, write.key_cache.shape[1] if write else 0
    queries, out, cos, sin = (rope.x, rope.out, rope.cos, rope.sin) if rope else (None,) * 4
    keys, values = (write.keys, write.values) if write else (None, None)
    rotation = record(*map(matrix, (queries, out, keys, values, cos, sin)), ints(query_heads, size, half))
    is_prefill = write is not None and write.batch.use is tp.PageTableUse.PREFILL_WRITE
    live = rope.live if rope and not write else None  # A write goes by positions alone.
    return Call(
        unit=Unit("rope.cu"),
        function="rope_and_write",
        grid=(count, -(-(query_heads + 2 * kv_heads) * (size - half) // _ROPE_THREADS)),
        threads=_ROPE_THREADS,
        arguments=(rotation, pointer(positions), pages(write), ints(is_prefill), rows(count, live)),
    )
