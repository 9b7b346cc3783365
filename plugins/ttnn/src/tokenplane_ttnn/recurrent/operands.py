"""The steps that the recurrent kernels share: cutting up their inputs, their gates, and products for each head."""

import numpy as np

from tokenplane import Buffer, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.padding import grown
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form

_PER_HEAD = Form("float32", True, lambda vector: vector.reshape(1, 1, 1, -1))
_RATES = Form("float32", True, lambda a_log: -np.exp(a_log.astype(np.float32)).reshape(1, 1, 1, -1))


def rows_of(chip: Chip, buffer: Buffer) -> Tensor:
    """An activation, in DRAM. Results lie where their operands do, and states are too large for L1."""
    return ttnn.to_memory_config(buffer.handle.rows(), chip.dram)


def cut(x: Tensor, axis: int, start: int, count: int) -> Tensor:
    """`count` indices of one axis, from `start` on."""
    starts, stops = [0] * len(x.shape), list(x.shape)
    starts[axis], stops[axis] = start, start + count
    return ttnn.slice(x, starts, stops)


def padded_heads(x: Tensor, start: int, heads: int, size: int, padded_size: int) -> Tensor:
    """The heads that begin at column `start` of [1, 1, rows, width], side by side, each padded with zeros."""
    rows = x.shape[2]
    if start % TILE == size % TILE == 0 and (heads == 1 or size == padded_size):
        return grown(cut(x, 3, start, heads * size), rows, heads * padded_size)
    columns = cut(ttnn.to_layout(x, ttnn.ROW_MAJOR_LAYOUT), 3, start, heads * size)
    padded = grown(ttnn.reshape(columns, (1, rows, heads, size)), heads, padded_size)
    return ttnn.to_layout(ttnn.reshape(padded, (1, 1, rows, heads * padded_size)), ttnn.TILE_LAYOUT)


def one_row_each(x: Tensor, heads: int) -> Tensor:
    """A decode step's [1, 1, sequences, heads * size] as float32 [sequences, heads, 1, size]."""
    _, _, sequences, width = x.shape
    return ttnn.reshape(ttnn.typecast(x, ttnn.float32), (sequences, heads, 1, width // heads))


def joined_rows(y: Tensor, size: int) -> Tensor:
    """The reverse of `one_row_each`, for the first `size` columns of each head."""
    sequences, heads, _, _ = y.shape
    return ttnn.typecast(ttnn.reshape(cut(y, 3, 0, size), (1, 1, sequences, heads * size)), ttnn.bfloat16)


def for_each_head(both: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Split [., 2 * groups, ., .] in two, and repeat each group for its heads."""
    if (repeats := 2 * heads // both.shape[1]) > 1:
        both = ttnn.repeat_interleave(both, repeats, 1)
    return cut(both, 1, 0, heads), cut(both, 1, heads, heads)


def time_steps(chip: Chip, gate: Buffer, bias: Buffer) -> Tensor:
    """`softplus(gate + bias)`, as float32 [1, 1, rows, heads]."""
    return ttnn.softplus(ttnn.add(ttnn.typecast(rows_of(chip, gate), ttnn.float32), bias.handle.form(_PER_HEAD)))


def log_decays(k: kernels.GatedDelta | kernels.SelectiveScan, steps: Tensor) -> Tensor:
    """The logarithm of what each time step leaves of the state."""
    return ttnn.multiply(steps, k.a_log.handle.form(_RATES))


def head_products(chip: Chip, a: Tensor, b: Tensor, *, transpose_b: bool = False) -> Tensor:
    """A float32 product for each sequence and head. Each runs on one core, where by default they would take turns."""
    columns = b.shape[2] if transpose_b else b.shape[3]
    one_core_each = ttnn.MatmulMultiCoreReuseProgramConfig(
        compute_with_storage_grid_size=chip.grid,
        in0_block_w=1,
        out_subblock_h=1,
        out_subblock_w=1,
        per_core_M=a.padded_shape[2] // TILE,
        per_core_N=columns // TILE,
    )
    return ttnn.matmul(
        a,
        b,
        transpose_b=transpose_b,
        program_config=one_core_each,
        dtype=ttnn.float32,
        memory_config=chip.dram,
        compute_kernel_config=chip.float32_sums,
    )
