"""What a step left on the device, read only when it is asked for."""

from collections.abc import Mapping

import numpy as np

from tokenplane import Array, Buffer, Device, kernels


class StepResults:
    """Rows count the step's outputs, in the order of its chunks. Good until the next step runs."""

    def __init__(
        self,
        device: Device,
        logits: Buffer,
        selection: kernels.Argmax | kernels.TopK | None,
        exposed: Mapping[str, Buffer],
    ) -> None:
        self._exposed = exposed
        self._device = device
        self._logits = logits
        self._selection = selection
        self._ids: Array | None = None
        self._probabilities: Array | None = None

    def logits(self, row: int) -> Array:
        """A float32 copy of one row."""
        return self._device.read(self._logits, start=row, stop=row + 1).astype(np.float32, copy=False).reshape(-1)

    def exposed(self, name: str, start: int, stop: int) -> Array:
        """Rows of a result that the model exposed."""
        return self._device.read(self._exposed[name], start=start, stop=stop).astype(np.float32, copy=False)

    def best(self, row: int) -> int:
        """The likeliest token, or -1 if the row is not finite."""
        ids = self._read_ids()
        token: int = ids.item(row) if ids.ndim == 1 else ids.item(row, 0)
        return token

    def candidates(self, row: int) -> tuple[Array, list[float]]:
        """The likeliest tokens in order, and their probabilities at the row's temperature."""
        assert isinstance(self._selection, kernels.TopK)
        if self._probabilities is None:
            self._probabilities = self._device.read(self._selection.probabilities)
        return self._read_ids()[row], self._probabilities[row].tolist()

    def _read_ids(self) -> Array:
        if self._ids is None:
            assert self._selection is not None
            self._ids = self._device.read(self._selection.out)
        return self._ids
