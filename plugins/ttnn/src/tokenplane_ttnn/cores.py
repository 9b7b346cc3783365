"""How the activations of a small step are spread over the cores' L1, which ttnn calls sharding.

Rows are width-sharded: each core holds some columns of all of them. Heads are height-sharded: each core holds all
the heads of one row. ttnn checks little of this, so only shapes that divide evenly are spread.
"""

import math
from typing import Any

from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import GRID_SIDE, MAX_SHARD_TILES, TILE
from tokenplane_ttnn.sdk import Tensor, ttnn

_USUAL_CORES = 32
_USUAL_SHARD_TILES = 4


def square_grid(chip: Chip) -> Any:
    """The cores that hold shards."""
    return ttnn.CoreCoord(min(chip.grid.x, GRID_SIDE), min(chip.grid.y, GRID_SIDE))


def rectangle_of(chip: Chip, count: int) -> tuple[int, int] | None:
    """The columns and rows of the widest rectangle of so many cores."""
    grid = square_grid(chip)
    for columns in range(grid.x, 0, -1):
        if count % columns == 0 and count // columns <= grid.y:
            return columns, count // columns
    return None


def cores_for_width(chip: Chip, width: int) -> int | None:
    """How many cores share a row of this width. None if it cannot be spread evenly."""
    tiles, remainder = divmod(width, TILE)
    grid = square_grid(chip)
    counts = [n for n in range(2, grid.x * grid.y + 1) if tiles % n == 0 and tiles // n <= MAX_SHARD_TILES]
    if remainder or tiles < 4 * _USUAL_SHARD_TILES or not counts:
        return None
    usual = min(_USUAL_CORES, tiles / _USUAL_SHARD_TILES)
    # A norm needs a rectangle.
    return min(counts, key=lambda count: (rectangle_of(chip, count) is None, abs(math.log(count / usual))))


def width_shards(chip: Chip, width: int, count: int) -> Any:
    """The memory configuration of up to 32 rows, in equal shards on `count` cores."""
    if rectangle := rectangle_of(chip, count):
        cores = _cores(*rectangle)
    else:
        cores = ttnn.num_cores_to_corerangeset(count, chip.grid, True)
    return _sharded(ttnn.TensorMemoryLayout.WIDTH_SHARDED, cores, width // count)


def row_rectangle(chip: Chip, rows: int, copies: int = 1) -> tuple[int, int] | None:
    """The first `rows` cores of the square grid, if they are a rectangle that fits it `copies` times."""
    grid = square_grid(chip)
    columns = min(rows, grid.x)
    if rows % columns or copies * rows // columns > grid.y:
        return None
    return columns, rows // columns


def head_shards(chip: Chip, rows: int, head_size: int, *, groups: range = range(1)) -> Any:
    """The memory configuration of [1, rows, up to 32 heads, head size], with a core for each row.

    Group 0 is the first cores, and group 1 as many below them.
    """
    if rectangle := row_rectangle(chip, rows, groups.stop):
        columns, height = rectangle
        cores = _cores(columns, height * len(groups), first_row=height * groups.start)
    else:
        assert groups == range(1), "only the first group may be ragged"
        cores = ttnn.num_cores_to_corerangeset(rows, chip.grid, True)
    return _sharded(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, cores, head_size)


def is_sharded_as(tensor: Tensor, config: Any) -> bool:
    return bool(tensor.is_sharded() and tensor.memory_config().shard_spec == config.shard_spec)


def sharded_as(tensor: Tensor, config: Any) -> Tensor:
    return tensor if is_sharded_as(tensor, config) else ttnn.to_memory_config(tensor, config)


def interleaved(chip: Chip, tensor: Tensor, memory: str = "device") -> Tensor:
    """Move a sharded tensor to `memory`. Any other stays where it is."""
    return ttnn.to_memory_config(tensor, chip.memories[memory]) if tensor.is_sharded() else tensor


def shard_width(tensor: Tensor) -> int:
    return int(tensor.memory_config().shard_spec.shape[1])


def _cores(columns: int, rows: int, first_row: int = 0) -> Any:
    first, last = ttnn.CoreCoord(0, first_row), ttnn.CoreCoord(columns - 1, first_row + rows - 1)
    return ttnn.CoreRangeSet({ttnn.CoreRange(first, last)})


def _sharded(layout: Any, cores: Any, width: int) -> Any:
    shard = ttnn.ShardSpec(cores, (TILE, width), ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(layout, ttnn.BufferType.L1, shard)
