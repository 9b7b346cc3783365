"""The variants of the attention kernels, and which of them a step can use."""

from typing import ClassVar

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.cards import Card
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.layouts import round_up
from tokenplane_cuda.planning.arguments import HALF_TYPES

BOX_SLOTS = 16
"""The slots that one TMA copy brings from the cache."""
PANEL_COLUMNS = 64
_BOOKKEEPING_BYTES = 512  # Of shared memory, for a block's task and its barriers.


@attrs.frozen(kw_only=True)
class Tiling:
    """How one variant of a kernel with mma.sync shares out its work."""

    phase: str
    """`decode` or `prefill` over a cache, or `packed` with none."""
    head: int
    """The size that a head is padded to."""
    keys: int
    """In a tile."""
    queries: int
    """In a thread block."""
    slices: int = 1
    """The warps among which a head's columns are shared, so that their sums fit in registers."""

    blocks_per_multiprocessor: ClassVar[int] = 2
    """With so many, the card counts as full."""

    @property
    def function(self) -> str:
        return f"attend_{self.phase}"

    @property
    def threads(self) -> int:
        teams = (self.keys if self.phase == "decode" else self.queries) // 16
        return 32 * teams * self.slices

    @property
    def shared_bytes(self) -> int:
        """Two stages of keys and values, the queries, and room to align them."""
        row_bytes = 64 if self.head == 32 else round_up(2 * self.head, 128)  # As in attention_tiles.cuh.
        return (4 * self.keys + self.queries) * row_bytes + 1024

    def fits(self, card: Card) -> bool:
        shares_of_scores = 2 * self.keys * self.threads if self.slices > 1 else 0
        return self.shared_bytes + shares_of_scores + _BOOKKEEPING_BYTES <= card.shared_bytes

    def unit(self, dtype: str) -> Unit:
        sizes = {"HEAD": self.head, "KEYS": self.keys, "SLICES": self.slices, "QUERIES": self.queries}
        return Unit.of(f"attention_{self.phase}.cu", HALF=HALF_TYPES[dtype], **sizes)

    def int8_unit(self, dtype: str) -> Unit:
        """The variant that widens an int8 cache to `dtype`."""
        file, macros = self.unit(dtype)
        return Unit(file, (*macros, ("INT8_CACHE", 1)))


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

PACKED_TILINGS = (
    Tiling(phase="packed", head=32, keys=64, queries=64),
    Tiling(phase="packed", head=64, keys=64, queries=64),
    Tiling(phase="packed", head=80, keys=64, queries=64),
    Tiling(phase="packed", head=128, keys=64, queries=64),
    Tiling(phase="packed", head=256, keys=32, queries=64),
    Tiling(phase="packed", head=576, keys=16, queries=16, slices=4),
)
"""For attention with no cache. Each fits every card."""


@attrs.frozen(kw_only=True)
class WgmmaTiling:
    """The same for the kernel with wgmma, which takes the place of a prefill tiling."""

    head: int
    keys: int
    stages: int
    """Of keys, and as many of values."""

    queries: ClassVar[int] = 128
    threads: ClassVar[int] = 384
    blocks_per_multiprocessor: ClassVar[int] = 1
    function: ClassVar[str] = "attend_wgmma"

    @property
    def shared_bytes(self) -> int:
        return (2 * self.stages * self.keys + self.queries) * 2 * self.head + 1024

    def fits(self, card: Card) -> bool:
        return self.shared_bytes + _BOOKKEEPING_BYTES <= card.shared_bytes

    def unit(self, dtype: str) -> Unit:
        sizes = {"HEAD": self.head, "KEYS": self.keys, "QUERIES": self.queries, "STAGES": self.stages}
        return Unit.of("attention_wgmma.cu", HALF=HALF_TYPES[dtype], **sizes)


WGMMA_TILINGS = (
    WgmmaTiling(head=64, keys=128, stages=4),
    WgmmaTiling(head=128, keys=128, stages=3),
    WgmmaTiling(head=256, keys=64, stages=2),
)


def tiling_for(k: kernels.PagedAttention, card: Card) -> Tiling:
    phase, head_size = "decode" if k.batch.use is tp.PageTableUse.DECODE else "prefill", k.key_cache.shape[3]
    for tiling in TILINGS:
        if tiling.phase == phase and tiling.head >= head_size and tiling.fits(card):
            return tiling
    raise tp.UnsupportedError(f"attention takes heads of up to {TILINGS[-1].head}, not {head_size}")


def packed_tiling_for(k: kernels.PackedAttention) -> Tiling:
    for tiling in PACKED_TILINGS:
        if tiling.head >= k.head_size:
            return tiling
    raise tp.UnsupportedError(f"PackedAttention takes heads of up to {PACKED_TILINGS[-1].head}, not {k.head_size}")


def wgmma_tiling_for(k: kernels.PagedAttention, card: Card) -> WgmmaTiling | None:
    """None for a decode step, which is bound by memory, and for what the kernel's copies cannot bring."""
    blocks, kv_heads, block_size, head_size = k.key_cache.shape
    tma_brings_the_cache = (
        block_size % BOX_SLOTS == 0
        and head_size >= PANEL_COLUMNS
        and blocks * kv_heads * block_size < 2**31  # A box's coordinates have 32 bits.
    )
    queries_go_as_they_are = k.queries.dtype == k.key_cache.dtype and head_size % 8 == 0
    if k.batch.use is tp.PageTableUse.DECODE or not (tma_brings_the_cache and queries_go_as_they_are):
        return None
    return next((tiling for tiling in WGMMA_TILINGS if tiling.head >= head_size and tiling.fits(card)), None)
