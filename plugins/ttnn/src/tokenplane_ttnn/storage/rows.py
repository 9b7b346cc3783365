"""Activations."""

import numpy as np

from tokenplane import Array, BufferSpec, InvalidInputError
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.heads import merge_heads, split_heads
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage.resident import Resident


class Rows(Resident):
    """What kernels compute, as [1, 1, rows, width].

    Loose scratch is whichever tensor an op last returned. That may be split, as [1, heads, rows, head size],
    and stays so from one op that wants heads to the next. Scratch that must outlive a replay is pinned.
    """

    def __init__(self, chip: Chip, spec: BufferSpec, format: Format, memory: str) -> None:
        super().__init__(chip, spec, format, memory)
        self.loose = spec.scratch

    def rows(self) -> Tensor:
        if self.tensor is None:
            raise InvalidInputError(f"{self.spec} is scratch, and has no value in this step")
        return merge_heads(self._chip, self.tensor)

    def heads(self, size: int) -> Tensor:
        if self.tensor is not None and self.tensor.shape[3] == size:
            return self.tensor
        return split_heads(self._chip, self.rows(), size)

    def store(self, result: Tensor) -> None:
        if not self.loose:
            ttnn.copy(merge_heads(self._chip, result), self.tensor)
        elif result.memory_config() == (wanted := self._chip.memories[self.memory]):
            self.tensor = result
        else:
            self.tensor = ttnn.to_memory_config(result, wanted)

    def pin(self) -> None:
        if self.loose:
            value, self.tensor = self.tensor, self._chip.allocate(self.format, self._home_memory)
            self.loose = False
            if value is not None:
                self.store(value)
            if self.memory != self._home_memory:
                super().enter_l1()

    def write(self, data: Array, start: int) -> None:
        self.pin()  # The host writes scratch between two parts of a split step.
        super().write(data, start)

    def enter_l1(self) -> None:
        if self.loose:
            self.memory = "l1"
            self._chip.note_placement()
        else:
            super().enter_l1()

    def leave_l1(self) -> None:
        super().leave_l1()
        if self.loose and self.tensor is not None:
            self.store(self.tensor)

    def _download(self) -> Array:
        if self.tensor is None:
            return np.zeros(self.spec.shape, self.format.host_dtype)
        return self._chip.download(self.tensor, self.format).swapaxes(1, 2).reshape(self.spec.shape)
