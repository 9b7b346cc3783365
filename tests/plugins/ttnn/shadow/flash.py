"""Attention as ttnn's kernels compute it: chunk by chunk, with a running maximum, sum and output.

Decode deals a row's chunks to several cores, and then merges their results in a tree. Every step follows the
kernels' source, and nothing is fitted to a measurement.
"""

from typing import NamedTuple

import numpy as np

from tests.plugins.ttnn.shadow.arithmetic import EXACT, Arithmetic, fast_exp
from tests.plugins.ttnn.shadow.formats import rounded

_LOWEST = np.float32(-1e38)
"""The maximum of a chunk that is wholly masked."""


class Partial(NamedTuple):
    """The result of some chunks. `total` and `weighted` are relative to `largest`."""

    largest: np.ndarray
    total: np.ndarray
    weighted: np.ndarray


class Flash(NamedTuple):
    chunk: int
    scale: float
    cores: int = 1
    arithmetic: Arithmetic = EXACT
    has_fast_exp: bool = False
    score_dtype: str = "float32"
    """Of the buffers that hold scores, weights and their sums between the steps."""
    output_dtype: str = "float32"

    def attend(self, queries, keys, values, mask, sinks):
        """Queries are [KV heads, rows, size], keys and values [KV heads, positions, size], the mask [rows, positions].

        The positions are whole chunks. The mask is added, so a NaN in any of them gets through.
        """
        scores = self._stored(self.arithmetic.product(queries, keys.swapaxes(1, 2))) + mask
        scores = scores.reshape(*scores.shape[:2], -1, self.chunk).transpose(2, 0, 1, 3)
        values = values.reshape(len(values), -1, self.chunk, values.shape[2]).swapaxes(0, 1)
        runs = np.array_split(np.arange(len(scores)), min(self.cores, len(scores)))

        largest = np.maximum(scores.max(axis=-1, keepdims=True), _LOWEST)
        largest = np.concatenate([np.maximum.accumulate(largest[run]) for run in runs])
        weights = self._stored(self._exp(self.arithmetic.add(scores, -largest), self.has_fast_exp))
        chunks = list(map(Partial, largest, *self._sums(weights, values)))

        partials = [self._run([chunks[index] for index in run]) for run in reversed(runs)]
        while len(partials) > 1:
            partials = [self._merge(*partials[first : first + 2]) for first in range(0, len(partials), 2)]
        result = partials[0]
        if sinks is not None:  # A sink is scaled like a score. It adds to the denominator only.
            result = self._merge(result, Partial(sinks, np.ones_like(result.total), np.zeros_like(result.weighted)))
        return self.arithmetic.multiply(result.weighted, self._stored(1 / result.total))

    def _sums(self, weights, values):
        """Each chunk's sum of weights, which is a product with ones, and its sum of weighted values."""
        sums = self.arithmetic.product(weights, np.concatenate([values, np.ones_like(values[..., :1])], axis=-1))
        return self._stored(sums[..., -1:]), rounded(sums[..., :-1], self.output_dtype)

    def _run(self, chunks):
        """One core's work. Each chunk is already relative to the largest score so far."""
        result, *further = chunks
        for chunk in further:
            result = self._sum(self._rescaled(result, chunk.largest), chunk)
        return result

    def _merge(self, first, second=None):
        if second is None:
            return first
        largest = np.maximum(first.largest, second.largest)
        return self._sum(self._rescaled(first, largest), self._rescaled(second, largest))

    def _rescaled(self, partial, largest):
        factor = rounded(self._exp(partial.largest - largest, is_fast=False), self.output_dtype)
        total, weighted = (self.arithmetic.multiply(sums, factor) for sums in (partial.total, partial.weighted))
        return Partial(largest, total, weighted)

    def _sum(self, first, second):
        total = self.arithmetic.add(first.total, second.total)
        weighted = self.arithmetic.add(first.weighted, second.weighted)
        return Partial(first.largest, self._stored(total), rounded(weighted, self.output_dtype))

    def _exp(self, differences, is_fast):
        scaled = differences * np.float32(self.scale)
        return fast_exp(scaled) if is_fast else np.exp(scaled)

    def _stored(self, x):
        return x if self.score_dtype == "float32" else rounded(x, self.score_dtype)
