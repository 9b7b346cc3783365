"""Logits as [1, rows, lines, line width]: each row is folded into tiles of its own.

A reduction gives each core whole rows of tiles, so one core would reduce all of [1, 1, 32, width]. Folded, the rows
are spread over the cores, a step of few rows is cheap, and a NaN meets no other row.
"""

import math
from collections.abc import Callable

import numpy as np

from tokenplane import Array, Buffer
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.sdk import Tensor, ttnn

MAX_WIDTH = 1 << 24
"""Columns are numbered and counted in float32."""
_MAX_LINE_WIDTH = 2048
"""A product may pass a partial sum through TF32, which holds every count up to this."""


class Fold:
    """The folded shape of some logits, and the ops on it. A number for each row is [1, rows, 1, 1]."""

    def __init__(self, chip: Chip, rows: int, width: int) -> None:
        self.chip, self.rows, self.width = chip, rows, width
        # The rows have no say in the shape, so a row's sums are rounded alike in every batch.
        self.lines = TILE * math.ceil(width / (TILE * _MAX_LINE_WIDTH))
        self.line_width = TILE * math.ceil(width / (TILE * self.lines))
        self.size = self.lines * self.line_width
        """The elements of a folded row, with its padding."""
        self.shape = (1, rows, self.lines, self.line_width)
        self.row_shape = (1, 1, self.lines, self.line_width)

    def logits(self, x: Buffer) -> Tensor:
        """Fold `x` into float32. The padding is minus infinity."""
        values = ttnn.to_memory_config(x.handle.rows(), self.chip.dram)
        if self.size > self.width:
            values = ttnn.pad(values, [(0, 0), (0, 0), (0, 0), (0, self.size - self.width)], -math.inf)
        values = ttnn.reshape(values, self.shape)
        return values if values.dtype == ttnn.float32 else ttnn.typecast(values, ttnn.float32)

    def padded(self, data: Array) -> Array:
        """Pad the last axis of `data` with zeros, to the size of a folded row."""
        return np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, self.size - data.shape[-1])])

    def upload(self, data: Array, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        """Send what serves one launch."""
        format = Format(shape, dtype)
        tensor = self.chip.temporary(format)
        self.chip.upload(tensor, format, data)
        return tensor

    def per_row(self, numbers: Array) -> Tensor:
        """Send a number for each row."""
        return self.upload(numbers, (1, self.rows, 1, 1))

    def unfolded(self, numbers: Tensor) -> Tensor:
        """A number for each row, as [1, 1, rows, 1]."""
        return ttnn.reshape(numbers, (1, 1, self.rows, 1))

    def columns(self) -> Tensor:
        """The column of each place in a row."""
        return self.chip.constant(Format(self.row_shape, "float32"), np.arange, self.size)

    def sum(self, values: Tensor) -> Tensor:
        return self._reduced(ttnn.sum, values)

    def max(self, values: Tensor) -> Tensor:
        return self._reduced(ttnn.max, values)

    def min(self, values: Tensor) -> Tensor:
        return self._reduced(ttnn.min, values)

    def is_whole(self, flags: Tensor) -> Tensor:
        """Whether a row has as many flags as columns."""
        return ttnn.eq(self.sum(flags), float(self.width))

    def flags_before(self, flags: Tensor) -> Tensor:
        """How many of a row's `flags` come before each place."""
        sums = self.chip.float32_sums
        # A running sum of float32 would move its axis to the front, and so give each element a row of a tile.
        triangle = Format((1, 1, self.line_width, self.line_width), "bfloat16")
        earlier = self.chip.constant(triangle, _is_earlier, self.line_width)
        in_line = ttnn.matmul(flags, earlier, dtype=ttnn.float32, compute_kernel_config=sums)
        totals = ttnn.sum(flags, dim=3, keepdim=True, compute_kernel_config=sums)
        return ttnn.add(in_line, ttnn.subtract(ttnn.cumsum(totals, dim=2), totals))

    def _reduced(self, op: Callable[..., Tensor], values: Tensor) -> Tensor:
        # Only with float32 sums does a reduction keep more of its inputs than TF32 holds.
        return op(values, dim=(2, 3), keepdim=True, compute_kernel_config=self.chip.float32_sums)


def _is_earlier(size: int) -> Array:
    return np.triu(np.ones((size, size), np.float32), 1)
