"""The penalties, biases and masks of `Sample`, and the counting of its draws."""

import math

import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_ttnn.chip import Format
from tokenplane_ttnn.sampling.folding import Fold, as_float32
from tokenplane_ttnn.sampling.inputs import contents
from tokenplane_ttnn.sdk import Tensor, ttnn

_LARGEST = float(np.finfo(np.float32).max)
_WORD_BITS = 32


class Edits:
    """The edits of one group of rows. A table that no live row uses is left out, unless the launch `warms_up`."""

    def __init__(self, fold: Fold, k: kernels.Sample, is_live: Array, *, warms_up: bool) -> None:
        def choices(table_rows: Buffer | None) -> list[int]:
            if table_rows is None:
                return []
            chosen: list[int] = np.where(is_live, contents(table_rows)[fold.group], -1).tolist()
            return chosen if warms_up or max(chosen) >= 0 else []

        self._fold, self._kernel, self._warms_up = fold, k, warms_up
        self._count_rows, self._bias_rows, self._mask_rows = map(choices, (k.count_rows, k.bias_rows, k.mask_rows))
        self.are_any = bool(self._count_rows or self._bias_rows or self._mask_rows)

    def logits(self, repetition: Array, presence: Array, frequency: Array) -> Tensor:
        """The edited logits, `sortable`. A forbidden column is minus infinity, like padding."""
        k, fold = self._kernel, self._fold
        unedited = fold.logits(k.x)
        if not self.are_any:
            return fold.sortable(unedited)
        logits = as_float32(unedited)
        if k.counts and self._count_rows:
            counts = k.counts.handle.joined(fold, self._count_rows, warms_up=self._warms_up)
            if k.recent is not None:
                counts = ttnn.add(counts, self._recent_counts(k.recent))
            if self._warms_up or (repetition != 1).any():
                logits = self._scaled(logits, counts, repetition)
            if self._warms_up or presence.any() or frequency.any():
                logits = ttnn.subtract(logits, self._losses(counts, presence, frequency))
        if k.biases and self._bias_rows:
            logits = ttnn.add(logits, k.biases.handle.joined(fold, self._bias_rows, warms_up=self._warms_up))
        if self._count_rows or self._bias_rows:
            logits = ttnn.clamp(logits, min=-_LARGEST, max=_LARGEST)
        if k.masks and self._mask_rows:
            logits = ttnn.where(self._allowed(k.masks), logits, -math.inf)
        return fold.sortable(as_float32(unedited), logits)

    def count(self, tokens: Array) -> None:
        """Add each row's token to its counts."""
        k = self._kernel
        if k.counts and self._count_rows and k.recent is None:
            k.counts.handle.count(self._fold, tokens, warms_up=self._warms_up)

    def _scaled(self, logits: Tensor, counts: Tensor, repetition: Array) -> Tensor:
        """Apply the repetition penalty."""
        down, up = self._fold.per_row(1 / repetition), self._fold.per_row(repetition)
        scaled = ttnn.add(ttnn.multiply(ttnn.relu(logits), down), ttnn.multiply(ttnn.clamp(logits, max=0.0), up))
        return ttnn.where(ttnn.gtz(ttnn.typecast(counts, ttnn.float32)), scaled, logits)

    def _losses(self, counts: Tensor, presence: Array, frequency: Array) -> Tensor:
        """The presence and frequency penalties. A count is 2 for each time in the output, plus 1 for the prompt."""
        times = ttnn.typecast(ttnn.bitwise_right_shift(counts, 1), ttnn.float32)
        once = ttnn.multiply(ttnn.gtz(times), self._fold.per_row(presence))
        times = ttnn.multiply(times, self._fold.per_row(frequency))  # This frees the counts before the sum.
        return ttnn.add(once, times)

    def _recent_counts(self, recent: Buffer) -> Tensor:
        fold = self._fold
        counts = np.zeros((fold.rows, fold.size), np.int32)
        for row, columns in enumerate(contents(recent)[fold.group]):
            if self._count_rows[row] >= 0:
                np.add.at(counts[row], columns[columns >= 0], 2)
        return fold.upload(counts, fold.shape, "int32")

    def _allowed(self, masks: Buffer) -> Tensor:
        """The masks cross as bits, and the chip gives each bit its column."""
        fold, words_per_row = self._fold, self._fold.size // _WORD_BITS
        words = np.full((fold.rows, words_per_row), -1, np.int32)
        for row, own in enumerate(self._mask_rows):
            if own >= 0:
                words[row, : masks.shape[1]] = masks.handle.read(own, own + 1)[0]
        sent = fold.upload(words, (1, fold.rows, fold.lines, fold.line_width // _WORD_BITS), "int32")
        shifts = fold.chip.constant(Format((1, 1, 1, _WORD_BITS), "int32"), np.arange, _WORD_BITS)
        shifted = ttnn.bitwise_right_shift(ttnn.reshape(sent, (1, fold.rows, words_per_row, 1)), shifts)
        return ttnn.typecast(ttnn.bitwise_and(ttnn.reshape(shifted, fold.shape), 1), ttnn.float32)
