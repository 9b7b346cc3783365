"""ttnn's exchanges between the chips of a mesh, over interleaved rows, [1, 1, rows, width]."""

from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.sdk import Tensor, ttnn

_COLUMNS = 3
_ALONG_THE_ROW_OF_CHIPS = 1


def all_gather(chip: Chip, shards: Tensor) -> Tensor:
    """Every chip gets the columns of all, in the chips' order."""
    return ttnn.all_gather(shards, _COLUMNS, cluster_axis=_ALONG_THE_ROW_OF_CHIPS, memory_config=chip.dram)


def own_columns(chip: Chip, whole: Tensor) -> Tensor:
    """Each chip keeps its shard of rows that all of them have. Nothing crosses a link."""
    if _has_whole_tiles_each(chip, whole):
        return _partition(chip, whole)
    shards = _partition(chip, ttnn.to_layout(whole, ttnn.ROW_MAJOR_LAYOUT))
    return ttnn.to_layout(shards, ttnn.TILE_LAYOUT)


def all_reduce(chip: Chip, terms: Tensor) -> Tensor:
    """Every chip gets the sum of the terms of all."""
    if _has_whole_tiles_each(chip, terms):  # ttnn's own op is the same two, but keeps its semaphores in the open L1.
        return all_gather(chip, reduce_scatter(chip, terms))
    return ttnn.all_reduce(terms, cluster_axis=_ALONG_THE_ROW_OF_CHIPS, memory_config=chip.dram)


def reduce_scatter(chip: Chip, terms: Tensor) -> Tensor:
    """Each chip gets its shard of the sum."""
    if not _has_whole_tiles_each(chip, terms):
        return own_columns(chip, all_reduce(chip, terms))
    return ttnn.reduce_scatter(
        terms, _COLUMNS, cluster_axis=_ALONG_THE_ROW_OF_CHIPS, memory_config=chip.dram, use_l1_small_for_semaphores=True
    )


def _partition(chip: Chip, whole: Tensor) -> Tensor:
    return ttnn.mesh_partition(whole, _COLUMNS, cluster_axis=_ALONG_THE_ROW_OF_CHIPS, memory_config=chip.dram)


def _has_whole_tiles_each(chip: Chip, whole: Tensor) -> bool:
    return bool(whole.shape[_COLUMNS] % (TILE * chip.count) == 0)
