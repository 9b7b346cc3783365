"""A rotary embedding over the first columns of each head. Their tiles are cut off, rotated, and put back."""

import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.rowwise import look_up
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form, Rows


def _for_both_halves(table: Array, filler: float) -> Array:
    """A table for whole tiles, with `filler` in the columns that are not rotated."""
    both = np.concatenate([table, table], axis=1).astype(np.float32)
    return np.pad(both, ((0, 0), (0, -both.shape[1] % TILE)), constant_values=filler)


def _quarter_turn(table: Array) -> Array:
    """The matrix that takes each pair (a, b) to (-b, a), and any other column to 0."""
    half = table.shape[1]
    return np.pad(np.kron([[0, 1], [-1, 0]], np.eye(half)), (0, -2 * half % TILE))[None, None]


_TABLE = Form("bfloat16", False, _for_both_halves)
_QUARTER_TURN = Form("bfloat16", True, _quarter_turn)


def rotate_partly(chip: Chip, k: kernels.Rope) -> None:
    x = k.x.handle.heads(k.head_size)
    cos, sin = _angles(chip, k.cos, k.positions, 1.0), _angles(chip, k.sin, k.positions, 0.0)
    (_, heads, rows, size), rotated, width = x.shape, 2 * k.cos.shape[1], cos.shape[3]
    front = ttnn.slice(x, [0, 0, 0, 0], [1, heads, rows, width], memory_config=chip.dram)
    if rotated == TILE or rotated % (2 * TILE) == 0:
        out = ttnn.experimental.rotary_embedding_hf(front, cos, sin, is_decode_mode=False, memory_config=chip.dram)
    else:  # That op cannot swap these halves.
        turn = k.cos.handle.form(_QUARTER_TURN)
        turned = ttnn.matmul(front, turn, memory_config=chip.dram, compute_kernel_config=chip.float32_sums)
        out = ttnn.add(ttnn.multiply(front, cos), ttnn.multiply(turned, sin))
    if width < size:
        rest = ttnn.slice(x, [0, 0, 0, width], [1, heads, rows, size], memory_config=chip.dram)
        out = ttnn.concat([out, rest], dim=3)
    k.out.handle.store(out)


def _angles(chip: Chip, table: Buffer, positions: Buffer, filler: float) -> Tensor:
    """Each row's cosines or sines, as [1, 1, rows, whole tiles]."""
    if isinstance(table.handle, Rows):  # A kernel may write it, so its lookup is not shared.
        half = look_up(positions, table.handle.rows(), chip.dram)
        return ttnn.concat([half, half], dim=3)
    return chip.shared(
        ("partial angles", table, positions, filler),
        lambda: look_up(positions, table.handle.form(_TABLE, filler), chip.dram),
    )
