"""Scales and zero points that a file stores for blocks of a matrix, and how they become those of its rows' groups."""

import math

import attrs
import numpy as np

from tokenplane import DTYPES, Array, checks
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.checkpoints.prequantized.parts import FLOATS
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor

POWERS = ("F8_E8M0", "U8")
"""The dtypes of scales that are stored as an exponent of 2, plus 127."""
SCALE_CODES = (*FLOATS, *POWERS)

# The last byte is NaN. bfloat16 holds all the other powers, and their halves.
_POWERS_OF_TWO = np.append(np.exp2(np.arange(255.0) - 127), np.nan).astype(DTYPES["bfloat16"])


@attrs.frozen
class Grid:
    """A matrix that is cut into blocks. Those at its lower and right edges may be partial."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int

    @staticmethod
    def over(shape: tuple[int, ...], block: tuple[int, int]) -> "Grid":
        rows, columns = shape[-2:]
        return Grid(rows, columns, min(block[0], rows), min(block[1], columns))

    @property
    def shape(self) -> tuple[int, int]:
        """The number of blocks along each axis."""
        return ceil_div(self.rows, self.block_rows), ceil_div(self.columns, self.block_columns)

    @property
    def group_size(self) -> int:
        """A row has a whole number of groups. So a partial block makes them smaller than the blocks."""
        return math.gcd(self.columns, self.block_columns)

    def fits(self, stored: StoredTensor, stack: tuple[int, ...] = ()) -> bool:
        """Whether a tensor has one entry for each block of each of `stack` matrices. Last axes of 1 may be left out."""
        full = (*stack, *self.shape)
        return stored.shape + (1,) * (len(full) - len(stored.shape)) == full

    def spread(self, of_blocks: Array) -> Array:
        """Return [rows, groups], given an entry for each block. The matrices of a stack come below each other."""
        of_blocks = of_blocks.reshape(-1, *self.shape)
        of_groups = of_blocks.take(np.arange(0, self.columns, self.group_size) // self.block_columns, axis=2)
        of_rows = of_groups.take(np.arange(self.rows) // self.block_rows, axis=1)
        return of_rows.reshape(-1, of_rows.shape[2])


def scale_dtype(stored: StoredTensor) -> str:
    return "bfloat16" if stored.code in POWERS else stored.dtype.name


def read_scales(stored: StoredTensor) -> Array:
    """Read scales as `scale_dtype`."""
    scales = _POWERS_OF_TWO[stored.read()] if stored.code in POWERS else stored.read()
    return finite(np.asarray(scales), stored)


def finite(scales: Array, stored: StoredTensor) -> Array:
    # Without their signs, floats are ordered as their bits are, and NumPy compares integers much faster than halves.
    unsigned = np.dtype(f"u{scales.itemsize}")
    magnitudes = scales.view(unsigned) & unsigned.type(np.iinfo(unsigned).max >> 1)
    infinity = np.array(np.inf, scales.dtype).view(unsigned)
    checks.require(magnitudes.max() < infinity, f"{stored.name} gives a scale that is NaN or infinite")
    return scales
