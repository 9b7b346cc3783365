"""Looks up rows of a table, and gives them as tiles."""

from typing import Any

from tokenplane_ttnn.sdk import Tensor, ttnn

_MAX_FUSED_WIDTH = 8192
"""A lookup that also tiles keeps two rows of tiles in one core's L1, which is 1 MiB at this width."""


def tiled_lookup(indices: Tensor, table: Tensor, memory: Any) -> Tensor:
    """[., count] indices give [., count, width]."""
    if table.shape[-1] <= _MAX_FUSED_WIDTH:
        return ttnn.embedding(indices, table, layout=ttnn.TILE_LAYOUT, memory_config=memory)
    rows = ttnn.embedding(indices, table, layout=ttnn.ROW_MAJOR_LAYOUT, memory_config=ttnn.DRAM_MEMORY_CONFIG)
    return ttnn.to_layout(rows, ttnn.TILE_LAYOUT, memory_config=memory)
