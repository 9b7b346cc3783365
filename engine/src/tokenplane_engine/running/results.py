"""What a step left on the device, read only when it is asked for."""

from collections.abc import Callable, Mapping
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np

from tokenplane import Array, Buffer, Device, TokenplaneError, kernels
from tokenplane_engine.graph.recording import LOGITS


class NotFiniteError(TokenplaneError):
    """The model gave NaN or an infinity."""


NOT_FINITE = (
    "the model gave non-finite logits: its weights may be damaged, or its keys and values may overflow "
    'float16, which kv_cache_dtype="float32" avoids'
)


class Reduction(NamedTuple):
    """Of a vocabulary of `size`, an LM head gives only these `tokens`."""

    tokens: Array
    size: int


class StepOutputs(NamedTuple):
    """The buffers from which a shape's results are read, and those that a kernel over its logits needs."""

    named: Mapping[str, Buffer]
    """The graph's outputs and taps."""
    live: Buffer
    """How many output rows the step has."""
    positions: Buffer | None
    """Each output row's position. Only a decode step has them on the device."""
    selection: kernels.Argmax | kernels.TopK | None
    tokens: Buffer | None
    """Where `Argmax` or `Sample` leaves each row's token. None if the host samples."""


class Scores(NamedTuple):
    """The two outputs of `LogProbabilities`, and the `wanted` of each live row."""

    columns: Buffer
    values: Buffer
    wanted: list[int]


class StepResults:
    """Reads a step's results from the device. It is valid until the next step runs.

    A `row` counts the step's output rows, in the order of its chunks.
    """

    def __init__(self, device: Device, outputs: StepOutputs, reduction: Reduction | None) -> None:
        self.outputs = outputs
        self.chosen = outputs.selection.out if outputs.selection else None
        """Each row's token, or its likeliest ones. Sampling on the device sets it, and the next two."""
        self.scores: Scores | None = None
        self.errors: Mapping[int, Exception] | None = None
        """Why some rows could not be sampled."""
        self._reduction = reduction
        self._device = device
        self._ids: Array | None = None
        self._probabilities: Array | None = None
        self._log_probabilities: list[dict[int, float]] | None = None

    def logits(self, row: int) -> Array:
        """Return a float32 copy of one row. Like `token`, it raises if the model gave a value that is not finite."""
        logits = self.rows(LOGITS, row, row + 1).reshape(-1)
        if not np.isfinite(logits).all():
            raise NotFiniteError(NOT_FINITE)
        if self._reduction is None:
            return logits
        whole = np.full(self._reduction.size, -np.inf, np.float32)
        whole[self._reduction.tokens] = logits
        return whole

    def rows(self, name: str, start: int, stop: int) -> Array:
        """Read some rows of one of the graph's outputs or taps."""
        return self._device.read(self.outputs.named[name], start=start, stop=stop).astype(np.float32, copy=False)

    def tokens(self) -> list[int]:
        """Return the token that the device chose for each row. It is -1 where the logits are not finite."""
        ids = self._read_ids()
        tokens: list[int] = ids.tolist() if ids.ndim == 1 else ids[:, 0].tolist()
        return tokens

    def token(self, row: int) -> int:
        """Return the token that the device chose. Unless it sampled, that is the likeliest."""
        if self.errors and row in self.errors:
            raise self.errors[row]
        ids = self._read_ids()
        token: int = ids.item(row) if ids.ndim == 1 else ids.item(row, 0)
        if token < 0:
            raise NotFiniteError(NOT_FINITE)
        return token

    def candidates(self, row: int) -> tuple[Array, list[float]]:
        """Return the likeliest tokens in order, and their probabilities at the row's temperature."""
        assert isinstance(self.outputs.selection, kernels.TopK)
        if self._probabilities is None:
            self._probabilities = self._device.read(self.outputs.selection.probabilities)
        return self._read_ids()[row], self._probabilities[row].tolist()

    def log_probabilities(self) -> list[dict[int, float]]:
        """Return what the device scored in each row: its token first, and then the likeliest, in order."""
        if self._log_probabilities is None:
            assert self.scores is not None
            columns, values, wanted = self.scores
            count, width = len(wanted), 1 + max(wanted)
            ids = self._device.read(columns)
            pairs = zip(
                ids[:count, :width].ravel().tolist(),
                self._device.read(values)[:count, :width].ravel().tolist(),
                strict=True,
            )
            if min(wanted) == width - 1:
                self._log_probabilities = list(map(dict, map(islice, repeat(pairs, count), repeat(width))))
            else:
                self._log_probabilities = [dict(list(islice(pairs, width))[: 1 + own]) for own in wanted]
            if self.chosen is None:
                self._ids = ids
        return self._log_probabilities

    def keep(self, pinned: Callable[[Buffer], Buffer]) -> None:
        """Copy the tokens and their scores into the buffers that `pinned` gives, where they outlast the next step."""

        def copied(buffer: Buffer) -> Buffer:
            target = pinned(buffer)
            self._device.copy(buffer, target)
            return target

        if self.scores is not None and min(self.scores.wanted) >= 0:
            self.chosen = None  # Every token is the first of its row's scored columns.
        if self.chosen is not None:
            self.chosen = copied(self.chosen)
        if self.scores is not None:
            self.scores = Scores(copied(self.scores.columns), copied(self.scores.values), self.scores.wanted)

    def _read_ids(self) -> Array:
        if self._ids is None:
            assert self.chosen is not None
            self._ids = self._device.read(self.chosen)
            if self._reduction:  # Padding rows hold anything.
                self._ids = np.where(self._ids < 0, -1, self._reduction.tokens.take(self._ids, mode="clip"))
        return self._ids
