"""The kernel that applies adapters. It gathers the step's adapters from their pages, and multiplies by all at once."""

import math
from collections.abc import Callable
from typing import Any

from tokenplane import BufferSpec, Purpose, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.lora.lanes import Lanes
from tokenplane_ttnn.lora.pool import Block, Pool, largest_piece
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Mirrored, Rows, Storage

_MAX_PIECES = 1 << 31
"""Pieces are numbered in 32 bits."""
_MAX_UNALIGNED_ELEMENTS = 1 << 20
"""DRAM pads each piece to as much as 64 bytes. So only a small pool is cut into pieces that are not whole tiles."""


def lora(chip: Chip, k: kernels.Lora) -> None:
    pool = Pool.of(chip, k)
    lanes = Lanes.of(chip, k, pool)
    settings = {"memory_config": chip.dram, "compute_kernel_config": chip.float32_sums}

    a = _stacked(chip, pool, lanes.pieces_of_a(k))
    hidden = ttnn.matmul(k.x.handle.rows(), a, transpose_b=True, dtype=ttnn.float32, **settings)
    scales = lanes.scales(k)
    # A factor of 0 would not keep the NaN of a row's input out of a row that has no adapter.
    hidden = ttnn.where(ttnn.logical_and(lanes.own_columns(), scales), ttnn.multiply(hidden, scales), 0.0)
    update = ttnn.matmul(hidden, _stacked(chip, pool, lanes.pieces_of_b(k)), dtype=ttnn.bfloat16, **settings)
    k.out.handle.store(ttnn.add(k.base.handle.rows(), update, memory_config=chip.memories[k.out.handle.memory]))


def _stacked(chip: Chip, pool: Pool, pieces: Tensor) -> Tensor:
    """The lanes' rows of A or of B, as [1, 1, columns, width]."""
    (_, runs, count, _), size = pieces.shape, pool.piece_size
    indices, shape = ttnn.reshape(pieces, (runs * count, TILE)), (1, 1, runs * TILE, count * size)
    if size % TILE:
        found = ttnn.reshape(ttnn.embedding(indices, pool.table), (runs, count, TILE, size))
        return ttnn.to_layout(ttnn.reshape(ttnn.transpose(found, 1, 2), shape), ttnn.TILE_LAYOUT)
    # Each core keeps the padding piece in L1, so that the empty lanes do not all read one bank of DRAM.
    found = ttnn.embedding(indices, pool.table, padding_idx=pool.zero_piece, layout=ttnn.TILE_LAYOUT)
    # One piece of 32 rows follows another, so the tiles already lie in the matrix's order.
    return ttnn.experimental.view(found, shape)


IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Chip, Any], None]] = {kernels.Lora: lora}


def supports(k: kernels.Kernel) -> bool:
    """Whether a kernel of a class in `IMPLEMENTATIONS` runs on the chip."""
    assert isinstance(k, kernels.Lora)
    pages = k.pages
    if not all(isinstance(buffer.handle, Rows) and buffer.dtype == "bfloat16" for buffer in (k.x, k.base, k.out)):
        return False
    if not all(isinstance(buffer.handle, Mirrored) for buffer in (k.choices, pages.slots, pages.ranks, pages.scales)):
        return False
    if not all(isinstance(block.handle, Block) for block in pages.blocks) or len(set(pages.blocks)) < len(pages.blocks):
        return False
    elements = sum(math.prod(block.shape) for block in pages.blocks)
    if largest_piece(k) % TILE:
        return elements <= _MAX_UNALIGNED_ELEMENTS
    return elements // TILE < _MAX_PIECES


def make_storage(chip: Chip, spec: BufferSpec) -> Storage | None:
    """How to hold a buffer that only these kernels use. None for any other buffer."""
    if spec.purpose is Purpose.LORA_PAGES and spec.dtype == "bfloat16" and spec.memory == "device":
        return Block(chip, spec)
    return None
