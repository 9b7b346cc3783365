"""The levels of a format: which is nearest to a number, and which scale fits a group of weights to them best."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenplane import Array, QuantFormat, host_threads
from tokenplane_engine.checkpoints.tensors import row_chunks

_OVERHANGS = np.linspace(-1, 1, 7)
"""How far past the outermost level a group's largest weight may lie, in steps between that level and the next."""


class Levels:
    """The integers that a format's scales multiply."""

    def __init__(self, format: QuantFormat) -> None:
        self._format = format
        levels = np.array(format.codebook or format.value_range, np.float32)
        self._lowest, self._highest = levels[0], levels[-1]
        # The levels are integers, so the nearest one changes only at a multiple of a half.
        quarters = np.arange(self._lowest, self._highest + 0.5, 0.5) + 0.25
        self._nearest_by_halves = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, quarters)]
        self._peaks = [
            np.float32(end + overhang * (end - neighbour))
            for end, neighbour in ((levels[0], levels[1]), (levels[-1], levels[-2]))
            for overhang in _OVERHANGS
        ]
        self._values = np.zeros(256, np.int8)  # By a level's byte.
        self._values[levels.astype(np.int8).view(np.uint8)] = format.value_range

    def nearest(self, numbers: Array) -> Array:
        """Return the nearest level to each of `numbers`, which are overwritten."""
        np.maximum(numbers, self._lowest, out=numbers)
        np.minimum(numbers, self._highest, out=numbers)
        if not self._format.codebook:
            return np.rint(numbers, out=numbers)
        numbers -= self._lowest
        numbers *= 2
        return self._nearest_by_halves.take(numbers.astype(np.intp), out=numbers, mode="clip")

    def values_of(self, levels: Array) -> Array:
        """Return the values that the format stores for `levels`."""
        return self._values[levels.astype(np.int8).view(np.uint8)]

    def search_scales(self, columns: Array, importance: Array) -> Array:
        """Return the scales, as [groups, rows], that leave the least squared error in a matrix of [columns, rows].

        Each column's error is weighted by its `importance`.
        """
        size = self._format.group_size
        groups = columns.reshape(-1, size, columns.shape[1])
        weights = importance.reshape(-1, 1, size)
        weights = weights / weights.max(axis=2, keepdims=True)
        scales = np.empty((len(groups), columns.shape[1]), self._format.scale_dtype)

        def search(some: slice) -> None:
            scales[some] = self._best_scales(groups[some], weights[some])

        with ThreadPoolExecutor(host_threads()) as pool:
            list(pool.map(search, row_chunks((len(groups), groups[0].size))))
        return scales

    def _best_scales(self, groups: Array, weights: Array) -> Array:
        """Try several places for each group's largest weight. At each, fit the scale by least squares."""
        highest, lowest = groups.max(axis=1, keepdims=True), groups.min(axis=1, keepdims=True)
        largest = np.where(highest > -lowest, highest, lowest)
        unit = groups * reciprocal(largest)
        best_fit, best_scale = np.zeros_like(largest), np.zeros_like(largest)
        for peak in self._peaks:
            levels = self.nearest(unit * peak)
            product = weights @ (levels * unit)
            scale = product * reciprocal(weights @ np.square(levels, out=levels))
            fit = scale * product  # The squared error is a constant minus this.
            np.copyto(best_scale, scale, where=fit > best_fit)
            np.maximum(best_fit, fit, out=best_fit)
        return np.asarray(best_scale * largest)[:, 0]


def reciprocal(numbers: Array) -> Array:
    """Return `1 / numbers`, with 0 for those that are too near 0 to have one."""
    return np.asarray(np.divide(1, numbers, out=np.zeros_like(numbers), where=np.abs(numbers) > 1e-30))
