"""Finds where a running sum over a row's ranked columns meets a goal, without sorting the row.

The sum over all columns of at least some value falls as that value rises. So the value at which it meets the goal
is found digit by digit, by trying thresholds. ttnn's `sort` would make 78 passes over a vocabulary of 128k, with
their indices, for one row as for 32.

Sums of the same row are always taken in the same order. They are therefore monotonic despite rounding, and the
result is the same for any size of digit.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_ttnn.chip import Format
from tokenplane_ttnn.sampling.folding import Fold
from tokenplane_ttnn.sdk import Tensor, ttnn

_MAGNITUDE = 0x7FFFFFFF
_LOWEST_KEY = -0x7F800000
"""That of minus infinity."""
_DIGIT_BITS = (4, 2)
_MOST_TRIED_ROWS = 32
"""A wider digit saves programs, and tries more thresholds on each row. They make at most so many rows."""


class _Boundary(NamedTuple):
    """The columns that share the value at which a running sum meets its goal."""

    above: Tensor
    """1 at each larger value."""
    tied: Tensor
    """1 at each of these columns."""
    before: Tensor
    """At each of these columns, the sum over all that are ranked before it."""


class Ranking:
    """The columns of folded float32 `values`, largest first and then by column. Only their leading `bits` differ."""

    def __init__(self, fold: Fold, values: Tensor, bits: int, *, warms_up: bool) -> None:
        self._fold = fold
        self._keys = _ordered_integers(values)
        self._lowest = fold.chip.constant(Format((1, fold.rows, 1, 1), "int32"), np.full, fold.rows, _LOWEST_KEY)
        digit = next(size for size in _DIGIT_BITS if (2**size - 1) * fold.rows <= _MOST_TRIED_ROWS)
        format = Format((2**digit - 1, 1, 1, 1), "int32")
        offsets = [fold.chip.constant(format, _offsets, digit, shift) for shift in range(32 - digit, -1, -digit)]
        # Every digit runs the same programs.
        self._offsets = offsets[: 1 if warms_up else bits // digit]

    def first(self, count: Tensor) -> Tensor:
        """1 at the first `count` columns."""
        return self.reaching(None, count)

    def reaching(self, weights: Tensor | None, goal: Tensor) -> Tensor:
        """1 at the fewest columns whose `weights` reach `goal`. With None, each weighs 1."""
        above, tied, before = self._boundary(weights, goal, ttnn.ge)
        return ttnn.where(tied, ttnn.lt(before, goal), above)

    def passing(self, weights: Tensor, goal: Tensor) -> Tensor:
        """The column at which the running sum of `weights` passes `goal`, which is less than their sum."""
        tied, before = self._boundary(weights, goal, ttnn.gt)[1:]
        # A cut may have dropped some of the tied columns. Rounding must not lead to those.
        is_reached = ttnn.multiply(ttnn.multiply(tied, ttnn.gtz(weights)), ttnn.le(before, goal))
        return self._fold.max(ttnn.where(is_reached, self._fold.columns(), -1.0))

    def _boundary(self, weights: Tensor | None, goal: Tensor, meets: Callable[..., Tensor]) -> _Boundary:
        fold = self._fold

        def weighted(flags: Tensor) -> Tensor:
            return flags if weights is None else ttnn.multiply(flags, weights)

        threshold = self._lowest
        for offsets in self._offsets:
            tried = ttnn.add(threshold, offsets)
            sums = fold.sum(weighted(ttnn.ge(self._keys, tried, dtype=ttnn.float32)))
            threshold = ttnn.where(meets(sums, goal, dtype=ttnn.int32), tried, threshold)
            threshold = ttnn.max(threshold, dim=0, keepdim=True)
        tied = ttnn.eq(self._keys, threshold, dtype=ttnn.float32)
        among_tied = weighted(fold.flags_before(tied))
        above = ttnn.gt(self._keys, threshold, dtype=ttnn.float32)
        return _Boundary(above, tied, ttnn.add(among_tied, fold.sum(weighted(above))))


def _ordered_integers(values: Tensor) -> Tensor:
    """int32 keys that compare as the floats do. Both zeros have the key 0."""
    bits = ttnn.bitcast(ttnn.bitcast(values, ttnn.uint32), ttnn.int32)
    return ttnn.where(ttnn.ltz(bits), ttnn.neg(ttnn.bitwise_and(bits, _MAGNITUDE)), bits)


def _offsets(digit_bits: int, shift: int) -> Array:
    """What each digit but 0 adds to a threshold. Those of the first digit wrap around, as the chip's sums do."""
    return (np.arange(1, 2**digit_bits, dtype=np.uint32) << np.uint32(shift)).view(np.int32)
