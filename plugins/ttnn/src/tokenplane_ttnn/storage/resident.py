"""A buffer that is one tensor on the chip."""

from tokenplane import Array, BufferSpec
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.sdk import Tensor, ttnn


class Resident:
    """One tensor at a fixed address, with its elements in the buffer's order."""

    def __init__(self, chip: Chip, spec: BufferSpec, format: Format, memory: str, tensor: Tensor = None) -> None:
        self.spec, self.format, self.memory = spec, format, memory
        self._chip = chip
        self._home_memory = memory
        self._home: Tensor = None  # Kept while it is in L1, so that the way back cannot fail.
        self.tensor = tensor
        if tensor is None and not spec.scratch:
            self.tensor = chip.allocate(format, memory)

    def write(self, data: Array, start: int) -> None:
        if len(data) < self.spec.shape[0]:  # ttnn transfers whole tensors only.
            whole = self._download()
            whole[start : start + len(data)] = data
            data = whole
        self._upload(data)

    def read(self, start: int, stop: int) -> Array:
        return self._download()[start:stop].astype(self.spec.numpy_dtype, order="C")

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

    def _upload(self, data: Array) -> None:
        self._chip.upload(self.tensor, self.format, data)

    def _download(self) -> Array:
        return self._chip.download(self.tensor, self.format).reshape(self.spec.shape)
