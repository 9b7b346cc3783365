"""Where each sequence of a step finds its state. Ops read that from tensors, so a trace does not freeze it."""

import numpy as np

from tokenplane import kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.paged import check_equal_shares
from tokenplane_ttnn.recurrent.states import States, destinations, slot_table
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form
from tokenplane_ttnn.storage.derived import Derived

_DESTINATIONS = Form("int32", False, destinations)
_SLOT_TABLE = Form("int32", False, slot_table)
_LIVE_ROWS = {
    dtype: Form(dtype, True, lambda lengths, share: (np.arange(share) < lengths[:, None]).reshape(1, 1, -1, 1))
    for dtype in ("bfloat16", "float32")
}


class Sequences:
    """One `StateBatch`, for all the layers. While the same sequences decode, nothing crosses to the chip."""

    def __init__(self, chip: Chip, batch: kernels.StateBatch) -> None:
        self._batch = batch
        self.count = batch.slots.shape[0]
        self.share = batch.positions.shape[0] // self.count
        """The rows of each sequence, with its padding."""
        self.lengths = Derived(chip, np.zeros(self.count, np.int32))
        """The live rows of each sequence."""
        self._sources = Derived(chip, np.full(self.count, -1, np.int32))
        self._targets = Derived(chip, np.full(self.count, -1, np.int32))

    @classmethod
    def of(cls, chip: Chip, batch: kernels.StateBatch) -> "Sequences":
        """The batch's tensors, up to date whenever the kernel that asks for them runs."""
        derived = batch.slots.handle.derived
        if batch not in derived:
            derived[batch] = cls(chip, batch)
        sequences: Sequences = derived[batch]
        chip.prepare(sequences._refresh)
        return sequences

    def load(self, states: States) -> Tensor:
        """Each sequence's state. It is zeros at position 0, and for a sequence of padding."""
        indices = self._sources.form(_DESTINATIONS, states.spec.shape[0], states.parts(self.count))
        return states.gather(self.count, indices)

    def save(self, states: States, advanced: Tensor) -> None:
        """Leave each live sequence's new state in its slot."""
        states.scatter(advanced, self._targets.form(_SLOT_TABLE))

    def without_padding(self, x: Tensor) -> Tensor:
        """[1, 1, rows, width] with zeros in the padding rows, which may have held NaN."""
        return ttnn.where(self.lengths.form(_LIVE_ROWS[x.dtype.name.lower()], self.share), x, 0.0)

    def _refresh(self) -> None:
        batch = self._batch
        check_equal_shares(batch.starts, self.share)
        positions = batch.positions.handle.array.reshape(self.count, self.share)
        lengths = (positions >= 0).sum(axis=1)
        targets = np.where(lengths > 0, batch.slots.handle.array, -1)
        self.lengths.update(lengths)
        self._sources.update(np.where(positions[:, 0] > 0, targets, -1))
        self._targets.update(targets)
