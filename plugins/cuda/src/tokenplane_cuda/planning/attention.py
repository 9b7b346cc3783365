"""The kernels that read the paged KV cache."""

import math

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.cards import Card
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import HALF_TYPES, ints, matrix, pages, pointer, real, record, rows
from tokenplane_cuda.planning.site import COUNTERS, PART_BYTES, Site

_LARGEST_COUNT = 2**30  # Of positions, and of a step's queries: the kernels add two such numbers in 32 bits.
_SCHEDULE_BYTES = 256  # Of shared memory, in which a block works out its task.


@attrs.frozen(kw_only=True)
class Tiling:
    """How one variant of an attention kernel shares out its work."""

    phase: str
    head: int
    """The size that a head is padded to."""
    keys: int
    """In a tile."""
    queries: int
    """In a thread block."""
    slices: int = 1
    """The warps among which a head's columns are shared, so that their sums fit in registers."""

    @property
    def threads(self) -> int:
        teams = (self.keys if self.phase == "decode" else self.queries) // 16
        return 32 * teams * self.slices

    @property
    def shared_bytes(self) -> int:
        """Two stages of keys and values, the queries, and room to align them."""
        return (4 * self.keys + self.queries) * 2 * self.head + 1024

    def fits(self, card: Card) -> bool:
        shares_of_scores = 2 * self.keys * self.threads if self.slices > 1 else 0
        return self.shared_bytes + shares_of_scores + _SCHEDULE_BYTES <= card.shared_bytes

    def unit(self, dtype: str) -> Unit:
        sizes = {"HEAD": self.head, "KEYS": self.keys, "SLICES": self.slices, "QUERIES": self.queries}
        return Unit.of(f"attention_{self.phase}.cu", HALF=HALF_TYPES[dtype], **sizes)


TILINGS = (
    Tiling(phase="decode", head=64, keys=64, queries=16),
    Tiling(phase="decode", head=128, keys=64, queries=16),
    Tiling(phase="decode", head=256, keys=32, queries=16),
    Tiling(phase="decode", head=512, keys=16, queries=16, slices=4),
    Tiling(phase="decode", head=576, keys=16, queries=16, slices=4),
    Tiling(phase="prefill", head=64, keys=64, queries=64),
    Tiling(phase="prefill", head=128, keys=64, queries=64),
    Tiling(phase="prefill", head=256, keys=32, queries=64),
    Tiling(phase="prefill", head=512, keys=16, queries=64, slices=2),
    Tiling(phase="prefill", head=512, keys=16, queries=16, slices=4),
    Tiling(phase="prefill", head=576, keys=16, queries=64, slices=2),
    Tiling(phase="prefill", head=576, keys=16, queries=16, slices=4),
)
"""The first that fits is used. The last for each head fits the 99 KiB of shared memory that every card has."""


def kv_move(k: kernels.KVMove, site: Site) -> list[Call]:
    (_, kv_heads, block_size, _), chunks = k.key_cache.shape, k.key_cache.handle.layout.pitch // 8
    caches, moves = map(pointer, (k.key_cache, k.value_cache)), map(pointer, (k.sources, k.targets))
    arguments = (*caches, *map(ints, (kv_heads, block_size, chunks)), *moves, rows(k.sources.shape[0], k.live))
    grid = (ceil_div(kv_heads * chunks, 32), 2)
    return [Call(unit=Unit("kv_move.cu"), function="move_slots", grid=grid, threads=32, arguments=arguments)]


def paged_attention(k: kernels.PagedAttention, site: Site) -> list[Call]:
    (count, width), (_, kv_heads, block_size, head_size) = k.queries.shape, k.key_cache.shape
    (sequences, columns), group = k.batch.table.shape, width // (kv_heads * head_size)
    if max(columns * block_size, count * group) > _LARGEST_COUNT:
        raise tp.UnsupportedError(f"attention takes up to {_LARGEST_COUNT} positions")
    phase = "decode" if k.batch.use is tp.PageTableUse.DECODE else "prefill"
    tiling, window = _tiling(phase, head_size, site.card), min(k.window or _LARGEST_COUNT, _LARGEST_COUNT)
    attention = record(
        *map(matrix, (k.queries, k.out, k.sinks)),
        pointer(k.batch.positions),
        ints(group, head_size, window),
        *map(real, _score_factors(k)),
    )
    if phase == "decode":  # A mask hides nothing here, since a row always sees itself.
        jobs, masks = count * ceil_div(group, tiling.queries), []
    else:
        jobs = count * group // tiling.queries + sequences
        masks = [record(pointer(k.mask), ints(k.mask.shape[1] if k.mask else 0))]
    longest = min(window + count - 1, columns * block_size)
    spare_blocks, sharing = _sharing(tiling, site, jobs=jobs, kv_heads=kv_heads, longest=longest)
    return [
        Call(
            unit=tiling.unit(k.key_cache.dtype),
            function=f"attend_{phase}",
            grid=((spare_blocks + jobs) * kv_heads,),
            threads=tiling.threads,
            shared_bytes=tiling.shared_bytes,
            arguments=(attention, pages(k), sharing, *masks),
        )
    ]


def _sharing(tiling: Tiling, site: Site, *, jobs: int, kv_heads: int, longest: int) -> tuple[int, bytes]:
    """The spare blocks for each KV head, and the `Sharing` of attention_splits.cuh.

    `jobs` is the most tiles of queries for one KV head, and `longest` the most positions that a sequence's rows see.
    """
    # Two blocks a multiprocessor fill the card. Each spare block needs a counter.
    wanted_blocks = min(2 * site.card.multiprocessors, COUNTERS // 2) // kv_heads
    most_splits = ceil_div(longest, tiling.keys) // 2  # A split has at least two tiles.
    if min(wanted_blocks, most_splits) < 2:
        return 0, record(site.workspace, ints(0, 0, 0))
    # Under `wanted_blocks` jobs can be over a fair share, and rounding up adds under one block for each.
    spare_blocks = min(wanted_blocks + min(wanted_blocks, jobs) - 1, jobs * most_splits)
    parts = min(site.part_bytes, PART_BYTES) // (kv_heads * 4 * (tiling.head + 4))
    return spare_blocks, record(site.workspace, ints(wanted_blocks, spare_blocks, parts))


def _tiling(phase: str, head_size: int, card: Card) -> Tiling:
    for tiling in TILINGS:
        if tiling.phase == phase and tiling.head >= head_size and tiling.fits(card):
            return tiling
    raise tp.UnsupportedError(f"attention takes heads of up to {TILINGS[-1].head}, not {head_size}")


def _score_factors(k: kernels.PagedAttention) -> tuple[float, float]:
    """`scale` and `cap_slope` of attention.cuh."""
    scale, cap_slope = k.scale, 0.0
    # A smaller slope would underflow in float32, and such a cap changes no score under 10^26.
    if k.softcap is not None and k.scale / k.softcap > 1e-30:
        scale, cap_slope = k.softcap, k.scale / k.softcap
    return max(scale * math.log2(math.e), 1e-37), cap_slope
