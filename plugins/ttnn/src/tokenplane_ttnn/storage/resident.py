"""A buffer that is one tensor on the chip."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Array, BufferSpec
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.sdk import Tensor, ttnn


class Resident:
    """One tensor at a fixed address, with its elements in the buffer's order.

    On a mesh its `spec` and `format` are those of one chip's shard. Only `write` and `read` see the whole.
    """

    def __init__(self, chip: Chip, spec: BufferSpec, format: Format, memory: str, tensor: Tensor = None) -> None:
        self.spec, self.format, self.memory = spec.shard(chip.count), format, memory
        self.whole_spec = spec
        self.shard_count = 1 if spec.shard_axis is None else chip.count
        self._chip = chip
        self._home_memory = memory
        self._home: Tensor = None  # Kept while it is in L1, so that the way back cannot fail.
        self.tensor = tensor
        if tensor is None and not spec.scratch:
            self.tensor = chip.allocate(format, memory)

    def write(self, data: Array, start: int) -> None:
        if len(data) < self.whole_spec.shape[0]:  # ttnn transfers whole tensors only.
            whole = self._joined(self._download())
            whole[start : start + len(data)] = data
            data = whole
        self._upload(self._cut(data))

    def read(self, start: int, stop: int) -> Array:
        return self._joined(self._download())[start:stop].astype(self.spec.numpy_dtype, order="C")

    def free(self) -> None:
        self.tensor = self._home = None

    def enter_l1(self) -> None:
        near = self._chip.allocate(self.format, "l1")
        ttnn.copy(self.tensor, near)
        self._home, self.tensor, self.memory = self.tensor, near, "l1"

    def leave_l1(self) -> None:
        if self._home is not None:
            ttnn.copy(self.tensor, self._home)
            self.tensor, self._home = self._home, None
        self.memory = self._home_memory
        self._chip.note_placement()

    def _cut(self, data: Array) -> Sequence[Array]:
        """Some rows, as their shards."""
        axis = self.whole_spec.shard_axis
        return [data] if axis is None else np.split(data, self.shard_count, axis)

    def _joined(self, shards: Sequence[Array]) -> Array:
        axis = self.whole_spec.shard_axis
        return shards[0] if axis is None else np.concatenate(shards, axis)

    def _upload(self, shards: Sequence[Array]) -> None:
        self._chip.upload_shards(self.tensor, self.format, shards)

    def _download(self) -> list[Array]:
        return [shard.reshape(self.spec.shape) for shard in self._as_stored(self.tensor)]

    def _as_stored(self, tensor: Tensor) -> list[Array]:
        """Each shard of a tensor, in the tensor's own shape."""
        return self._chip.download_shards(tensor, self.format, self.shard_count)
