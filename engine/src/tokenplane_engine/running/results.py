"""What a step left on the device, read only when it is asked for."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenplane import Array, Buffer, Device, TokenplaneError, kernels
from tokenplane_engine.graph.recording import LOGITS


class NotFiniteError(TokenplaneError):
    """The model gave NaN or an infinity."""


_NOT_FINITE = (
    "the model gave non-finite logits: its weights may be damaged, or its keys and values may overflow "
    'float16, which kv_cache_dtype="float32" avoids'
)


class Reduction(NamedTuple):
    """Of a vocabulary of `size`, an LM head gives only these `tokens`."""

    tokens: Array
    size: int


class StepResults:
    """Reads a step's results from the device. It is valid until the next step runs.

    A `row` counts the step's output rows, in the order of its chunks.
    """

    def __init__(
        self,
        device: Device,
        buffers: Mapping[str, Buffer],
        selection: kernels.Argmax | kernels.TopK | None,
        reduction: Reduction | None,
    ) -> None:
        self._reduction = reduction
        self._buffers = buffers
        self._device = device
        self._logits = buffers[LOGITS]
        self._selection = selection
        self._ids: Array | None = None
        self._probabilities: Array | None = None

    def logits(self, row: int) -> Array:
        """Return a float32 copy of one row. Like `best`, it raises if the model gave a value that is not finite."""
        logits = self._device.read(self._logits, start=row, stop=row + 1).astype(np.float32, copy=False).reshape(-1)
        if not np.isfinite(logits).all():
            raise NotFiniteError(_NOT_FINITE)
        if self._reduction is None:
            return logits
        whole = np.full(self._reduction.size, -np.inf, np.float32)
        whole[self._reduction.tokens] = logits
        return whole

    def rows(self, name: str, start: int, stop: int) -> Array:
        """Read some rows of one of the graph's outputs or taps."""
        return self._device.read(self._buffers[name], start=start, stop=stop).astype(np.float32, copy=False)

    def best(self, row: int) -> int:
        """Return the likeliest token."""
        ids = self._read_ids()
        token: int = ids.item(row) if ids.ndim == 1 else ids.item(row, 0)
        if token < 0:
            raise NotFiniteError(_NOT_FINITE)
        return token

    def candidates(self, row: int) -> tuple[Array, list[float]]:
        """Return the likeliest tokens in order, and their probabilities at the row's temperature."""
        assert isinstance(self._selection, kernels.TopK)
        if self._probabilities is None:
            self._probabilities = self._device.read(self._selection.probabilities)
        return self._read_ids()[row], self._probabilities[row].tolist()

    def _read_ids(self) -> Array:
        if self._ids is None:
            assert self._selection is not None
            self._ids = self._device.read(self._selection.out)
            if self._reduction:  # Padding rows hold anything.
                self._ids = np.where(self._ids < 0, -1, self._reduction.tokens.take(self._ids, mode="clip"))
        return self._ids
