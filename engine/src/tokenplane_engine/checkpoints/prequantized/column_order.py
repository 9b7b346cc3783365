"""Reads `g_idx`, which gives the group of each column of a matrix that was quantised in order of importance."""

import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.prequantized.scales import Grid
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor


def read_column_order(g_idx: StoredTensor | None, grid: Grid) -> Array | None:
    """Return the order of columns that makes neighbours of each group's, or None if they are neighbours already."""
    if g_idx is None:
        return None
    if g_idx.shape != (grid.columns,):
        raise InvalidInputError(f"{g_idx.name} has shape {list(g_idx.shape)}, but there are {grid.columns} columns")
    groups = g_idx.read()
    in_order = np.arange(grid.columns) // grid.block_columns
    if np.array_equal(groups, in_order):
        return None
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise InvalidInputError(f"{g_idx.name} must hold groups from 0 to {in_order[-1]}: download the model again")
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], in_order):
        raise UnsupportedError(
            f"{g_idx.name} has groups of unequal sizes, which is not supported: "
            f"all but the last must have {grid.block_columns} columns"
        )
    return order.astype(np.int32)


def require_order(g_idx: StoredTensor | None, grid: Grid, name: str, key: str) -> None:
    """Refuse a matrix of several groups that lacks `name`, though its configuration's `key` says that it has one."""
    if g_idx is None and grid.shape[1] > 1:
        raise InvalidInputError(f"it has no tensor {name}, which {key} calls for")
