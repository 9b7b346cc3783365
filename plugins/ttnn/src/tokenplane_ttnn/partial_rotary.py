"""A rotary embedding over the first columns of each head, or over a head of any size.

The tiles of those columns are cut off, rotated, and put back.
"""

import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.padding import grown, shrunk
from tokenplane_ttnn.rowwise import look_up
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form, Rows


def _for_both_halves(table: Array, filler: float) -> Array:
    """A table for whole tiles, with `filler` in the columns that are not rotated."""
    both = np.concatenate([table, table], axis=1).astype(np.float32)
    return np.pad(both, ((0, 0), (0, -both.shape[1] % TILE)), constant_values=filler)


def _doubling(half: int) -> Array:
    """The matrix that gives a row of angles for both halves, and zeros after them."""
    return _for_both_halves(np.eye(half), 0.0)


def _filling(half: int, filler: float) -> Array:
    """The row that puts `filler` in place of those zeros."""
    return _for_both_halves(np.zeros((1, half)), filler)


def _quarter_turn(half: int) -> Array:
    """The matrix that takes each pair (a, b) to (-b, a), and any other column to 0."""
    return np.pad(np.kron([[0, 1], [-1, 0]], np.eye(half)), (0, -2 * half % TILE))


_TABLE = Form("bfloat16", False, _for_both_halves)


def rotate_partly(chip: Chip, k: kernels.Rope) -> None:
    rows, half, size = k.x.shape[0], k.cos.shape[1], k.head_size + -k.head_size % TILE
    x = grown(k.x.handle.heads(k.head_size), rows, size)
    cos, sin = _angles(chip, k.cos, k.positions, 1.0), _angles(chip, k.sin, k.positions, 0.0)
    heads, width = x.shape[1], cos.shape[3]
    front = ttnn.slice(x, [0, 0, 0, 0], [1, heads, rows, width], memory_config=chip.dram)
    if 2 * half == TILE or half % TILE == 0:
        out = ttnn.experimental.rotary_embedding_hf(front, cos, sin, is_decode_mode=False, memory_config=chip.dram)
    else:  # That op cannot swap these halves.
        turned = _product(chip, front, chip.constant(Format((1, 1, width, width), "bfloat16"), _quarter_turn, half))
        out = ttnn.add(ttnn.multiply(front, cos), ttnn.multiply(turned, sin))
    if width < size:
        rest = ttnn.slice(x, [0, 0, 0, width], [1, heads, rows, size], memory_config=chip.dram)
        out = ttnn.concat([out, rest], dim=3)
    k.out.handle.store(shrunk(out, rows, k.head_size))


def _angles(chip: Chip, table: Buffer, positions: Buffer, filler: float) -> Tensor:
    """Each row's cosines or sines, as [1, 1, rows, whole tiles]."""
    if isinstance(table.handle, Rows):  # A kernel may write it, so its lookup is not shared.
        return doubled(chip, look_up(positions, table.handle.rows(), chip.dram), filler)
    return chip.shared(
        ("partial angles", table, positions, filler),
        lambda: look_up(positions, table.handle.form(_TABLE, filler), chip.dram),
    )


def doubled(chip: Chip, found: Tensor, filler: float = 0.0) -> Tensor:
    """Rows of angles for both halves, in whole tiles, with `filler` in the columns that are not rotated."""
    half = found.shape[3]
    if half % TILE == 0:
        return ttnn.concat([found, found], dim=3)
    width = 2 * half + -2 * half % TILE
    both = _product(chip, found, chip.constant(Format((1, 1, half, width), "bfloat16"), _doubling, half))
    if not filler or width == 2 * half:
        return both
    return ttnn.add(both, chip.constant(Format((1, 1, 1, width), "bfloat16"), _filling, half, filler))


def _product(chip: Chip, x: Tensor, matrix: Tensor) -> Tensor:
    return ttnn.matmul(x, matrix, memory_config=chip.dram, compute_kernel_config=chip.float32_sums)
