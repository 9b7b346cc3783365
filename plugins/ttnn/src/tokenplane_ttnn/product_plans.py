"""The settings of a product with a banked weight: one of which each DRAM bank holds a run of columns.

ttnn calls such a weight DRAM-sharded. In decode, the core next to each bank reads it in long bursts. ttnn has no
default settings for it, in decode or in prefill, and does not check that they match the banks.
"""

import math
from typing import Any

from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE, TILE_BYTES
from tokenplane_ttnn.sdk import ttnn

# The L1 of each core that a product leaves to the step's activations.
_DECODE_RESERVE = 384 << 10
_PREFILL_RESERVE = 64 << 10
_MAX_BLOCK_TILES = 8
_MAX_SUBBLOCK_TILES = 4  # The registers hold so many tiles of float32 sums.
_ACTIVATION_TILE = TILE_BYTES["bfloat16"]
_RESULT_TILE = TILE_BYTES["bfloat16"] + TILE_BYTES["float32"]  # A result, and its running sum.


def matrix_format(chip: Chip, inputs: int, outputs: int, dtype: str) -> Format:
    """A weight is banked if both kinds of product fit it, and little of its memory would be padding."""
    plain = Format((1, 1, inputs, outputs), dtype)
    if outputs % TILE or cores.cores_for_width(chip, inputs) is None:
        return plain
    padded_outputs = chip.bank_width(outputs) * chip.banks
    if 3 * padded_outputs > 4 * outputs:  # Over a quarter of it would be padding.
        return plain
    return plain._replace(banked=_fits_decode(chip, plain, depth=1) and _fits_prefill(chip, plain, height=1, depth=1))


def future_padding(chip: Chip, weight: Format) -> Format | None:
    """For a weight that is too narrow for the banks: half the padding that two like it would add to a joint."""
    *_, inputs, outputs = weight.shape
    if weight.banked or outputs % TILE or outputs > 2 * TILE * chip.banks or not cores.cores_for_width(chip, inputs):
        return None
    padding = chip.bank_width(2 * outputs) * chip.banks - 2 * outputs
    return Format((1, 1, inputs, padding // 2), weight.dtype) if padding else None


def decode_settings(chip: Chip, weight: Format, input_shard_width: int, output_shard_width: int) -> Any:
    """For up to 32 rows, which are width-sharded before and after."""
    depths = _divisors(input_shard_width // TILE, _MAX_BLOCK_TILES)
    return ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(
        in0_block_w=max(depth for depth in depths if _fits_decode(chip, weight, depth)),
        per_core_M=1,
        per_core_N=output_shard_width // TILE,
    )


def prefill_settings(chip: Chip, weight: Format, rows: int) -> Any:
    """For more rows, which are interleaved. Each core computes some tiles of rows, for one run of columns."""
    columns = _prefill_columns(chip, weight)
    row_tiles = math.ceil(rows / (TILE * chip.grid.y))
    blocks = [
        (height, depth)
        for height in _divisors(row_tiles, _MAX_BLOCK_TILES)
        for depth in _divisors(weight.shape[2] // TILE, _MAX_BLOCK_TILES)
        if _fits_prefill(chip, weight, height, depth)
    ]
    # A taller block reads the weight fewer times, and a deeper one stores its sums fewer times.
    height, depth = max(blocks, key=lambda block: (min(block), math.prod(block), block[0]))
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=ttnn.CoreCoord(_prefill_cores(chip), chip.grid.y),
        in0_block_w=depth,
        out_subblock_h=1,
        out_subblock_w=max(_divisors(columns, _MAX_SUBBLOCK_TILES)),
        out_block_h=height,
        out_block_w=columns,  # The reader of a banked weight knows only one block across.
        per_core_M=row_tiles,
        per_core_N=columns,
        transpose_mcast=False,
        fused_activation=None,
    )


def _fits_decode(chip: Chip, weight: Format, depth: int) -> bool:
    """A core keeps two blocks of inputs, three of weights, and its results."""
    columns = chip.bank_width(weight.shape[3]) // TILE
    operands = depth * (2 * _ACTIVATION_TILE + 3 * columns * TILE_BYTES[weight.dtype])
    results = (columns + _MAX_SUBBLOCK_TILES) * _RESULT_TILE
    return operands + results <= chip.kernel_l1_bytes - _DECODE_RESERVE


def _fits_prefill(chip: Chip, weight: Format, height: int, depth: int) -> bool:
    """A core keeps two blocks each of inputs and weights, and one of results."""
    columns = _prefill_columns(chip, weight)
    operands = 2 * depth * (height * _ACTIVATION_TILE + columns * TILE_BYTES[weight.dtype])
    return operands + height * columns * _RESULT_TILE <= chip.kernel_l1_bytes - _PREFILL_RESERVE


def _prefill_cores(chip: Chip) -> int:
    """The cores across. A core that took fewer columns than a bank holds would silently get the wrong ones."""
    return int(min(chip.grid.x, chip.banks))


def _prefill_columns(chip: Chip, weight: Format) -> int:
    """The tiles across that one core computes."""
    return math.ceil(weight.shape[3] / (TILE * _prefill_cores(chip)))


def _divisors(number: int, largest: int) -> list[int]:
    return [divisor for divisor in range(1, largest + 1) if number % divisor == 0]
