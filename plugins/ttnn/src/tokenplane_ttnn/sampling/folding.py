"""Logits as [1, rows, lines, line width]: each row is folded into tiles of its own.

A reduction gives each core whole rows of tiles, so one core would reduce all of [1, 1, 32, width]. Folded, the rows
are spread over the cores, a step of few rows is cheap, and a NaN meets no other row.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tokenplane import Array, Buffer
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.sdk import Tensor, ttnn

MAX_WIDTH = 1 << 24
"""Columns are numbered and counted in float32."""
BYTES_PER_COLUMN = 52 * TILE
"""The most memory that a launch takes, with its tables and constants: 13 float32 copies of a group of rows."""
_MAX_LINE_WIDTH = 2048
"""A product may pass a partial sum through TF32, which holds every count up to this."""


class Fold:
    """The folded shape of a `group` of rows of logits, and the ops on it. A number for each row is [1, rows, 1, 1]."""

    def __init__(self, chip: Chip, group: slice, width: int) -> None:
        self.chip, self.group, self.width = chip, group, width
        self.rows: int = group.stop - group.start
        # The rows have no say in the shape, so a row's sums are rounded alike in every batch.
        self.lines = TILE * math.ceil(width / (TILE * _MAX_LINE_WIDTH))
        self.line_width = TILE * math.ceil(width / (TILE * self.lines))
        self.size = self.lines * self.line_width
        """The elements of a folded row, with its padding."""
        self.shape = (1, self.rows, self.lines, self.line_width)
        self.row_shape = (1, 1, self.lines, self.line_width)

    def rows_of(self, activation: Buffer) -> Tensor:
        """The group's rows, as [1, 1, rows, width]."""
        values = ttnn.to_memory_config(activation.handle.rows(), self.chip.dram)
        if self.rows == activation.shape[0]:
            return values
        return ttnn.slice(values, [0, 0, self.group.start, 0], [1, 1, self.group.stop, values.shape[3]])

    def logits(self, x: Buffer) -> Tensor:
        """Fold the group's rows of `x`. The padding is minus infinity."""
        values = self.rows_of(x)
        if self.size > self.width:
            values = ttnn.pad(values, [(0, 0), (0, 0), (0, 0), (0, self.size - self.width)], -math.inf)
        return ttnn.reshape(values, self.shape)

    def sortable(self, logits: Tensor, edited: Tensor = None) -> Tensor:
        """The logits, or else their `edited` values, with plus infinity for each column whose logit is not finite.

        `topk` cannot sort a NaN. This way a row's largest value also tells whether the row was finite.
        """
        format = Format(self.row_shape, logits.dtype.name.lower())
        infinities = self.chip.constant(format, _infinities, self.width, self.size)
        return ttnn.where(ttnn.isfinite(logits), logits if edited is None else edited, infinities)

    def row(self, values: Tensor, row: int) -> Tensor:
        """One row of folded values."""
        return ttnn.slice(values, [0, row, 0, 0], [1, row + 1, self.lines, self.line_width])

    def padded(self, data: Array) -> Array:
        """Pad the last axis of `data` with zeros, to the size of a folded row."""
        return np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, self.size - data.shape[-1])])

    def upload(self, data: Array, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        """Send what serves one launch."""
        return self.chip.staged(Format(shape, dtype), [data])

    def download(self, values: Tensor) -> Array:
        """Wait for float32 [1, 1, rows, any], and give it as [rows, any]."""
        return np.asarray(self.chip.download(values, Format(tuple(values.shape), "float32"))[0, 0])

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


def folds(chip: Chip, x: Buffer) -> list[Fold]:
    """Split logits into groups of rows, so that a launch's memory does not grow with its rows."""
    rows, width = x.shape
    return [Fold(chip, slice(start, min(start + TILE, rows)), width) for start in range(0, rows, TILE)]


def joined_rows(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else ttnn.concat(rows, dim=1)


def as_float32(values: Tensor) -> Tensor:
    return values if values.dtype == ttnn.float32 else ttnn.typecast(values, ttnn.float32)


def weights_of(logits: Tensor, peak: Tensor, scale: Tensor) -> Tensor:
    """`scale` is the reciprocal of the temperature."""
    return ttnn.exp(ttnn.multiply(ttnn.subtract(logits, peak), scale))


def store(out: Buffer, groups: Sequence[Tensor]) -> None:
    """Store the float32 result of each group of rows."""
    result = groups[0] if len(groups) == 1 else ttnn.concat(list(groups), dim=2)
    out.handle.store(result if out.dtype == "float32" else ttnn.typecast(result, ttnn.int32))


def _infinities(width: int, size: int) -> Array:
    return np.where(np.arange(size) < width, np.inf, -np.inf)


def _is_earlier(size: int) -> Array:
    return np.triu(np.ones((size, size), np.float32), 1)
