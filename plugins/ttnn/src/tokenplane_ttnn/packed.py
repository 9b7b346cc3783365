"""Attention over packed sequences, on ttnn's windowed attention. Each sequence is a window, and the padding is one too.

The op reads whole chunks of keys and values, and masks by addition. So a NaN would reach the sequences that share
its chunk. Rows that are not finite are therefore zeroed first, and the rows that see one are set to NaN afterwards.
"""

import math

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn import limits
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.heads import split_heads
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.padding import grown, shrunk
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form


def _window_bounds(starts: Array, padded_rows: int) -> Array:
    """Always as many as the op reads. The windows after the padding's are empty."""
    return np.pad(starts, (0, limits.WINDOW_BOUNDS - len(starts)), constant_values=padded_rows)


_WINDOW_BOUNDS = Form("int32", False, _window_bounds)
_LIVE_ROWS = Form("bfloat16", True, lambda starts, rows: (np.arange(rows) < starts[-1]).reshape(1, 1, -1, 1))


def can_attend(k: kernels.PackedAttention) -> bool:
    return k.starts.shape[0] < limits.WINDOW_BOUNDS and k.head_size <= limits.MAX_PACKED_HEAD_SIZE


def attention(chip: Chip, k: kernels.PackedAttention) -> None:
    queries, keys, values = k.queries.handle.heads(k.head_size), k.keys.handle.rows(), k.values.handle.rows()
    is_live = k.starts.handle.form(_LIVE_ROWS, k.keys.shape[0])
    is_finite = ttnn.min(ttnn.multiply(ttnn.isfinite(keys), ttnn.isfinite(values)), dim=-1, keepdim=True)
    is_usable = ttnn.multiply(is_live, is_finite)

    def usable_heads(rows: Tensor) -> Tensor:
        return split_heads(chip, ttnn.where(is_usable, rows, 0.0, memory_config=chip.dram), k.head_size)

    attended = _attend(chip, k, queries, usable_heads(keys), usable_heads(values))
    is_sound = _sees_none_of(chip, k, ttnn.subtract(is_live, is_usable))
    k.out.handle.store(ttnn.where(is_sound, attended, math.nan, memory_config=chip.dram))


def _sees_none_of(chip: Chip, k: kernels.PackedAttention, is_marked: Tensor) -> Tensor:
    """For each row, whether it sees no marked row. With equal scores, attention gives the share of those."""
    zeros = ttnn.zeros_like(is_marked)
    share = _attend(chip, k, zeros, zeros, is_marked)
    smallest_share = 1 / k.keys.shape[0]
    return ttnn.lt(share, smallest_share / 2)


def _attend(chip: Chip, k: kernels.PackedAttention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is [1, heads, rows, size]. The op takes heads of whole tiles, and zeros change no score."""
    _, _, rows, size = queries.shape
    chunk = _chunk(k)
    padded_rows, padded_size = rows + -rows % chunk, size + -size % TILE
    attended = ttnn.transformer.scaled_dot_product_attention(
        *(grown(ttnn.to_memory_config(x, chip.dram), padded_rows, padded_size) for x in (queries, keys, values)),
        cu_window_seqlens=ttnn.to_memory_config(k.starts.handle.form(_WINDOW_BOUNDS, padded_rows), chip.dram),
        is_causal=k.causal,
        scale=float(np.float32(k.scale)),
        program_config=ttnn.SDPAProgramConfig(
            compute_with_storage_grid_size=chip.grid, q_chunk_size=chunk, k_chunk_size=chunk, exp_approx_mode=False
        ),
        compute_kernel_config=chip.float32_sums,
        memory_config=chip.dram,
    )
    return shrunk(attended, rows, size)


def _chunk(k: kernels.PackedAttention) -> int:
    """The op rounds after each chunk, so a long step takes large ones. Small ones give a short step more cores."""
    if k.queries.shape[0] < limits.LONG_PACKED_ROWS:
        return 64
    return 256 if k.head_size <= 96 else 128  # A core's L1 holds no more.
