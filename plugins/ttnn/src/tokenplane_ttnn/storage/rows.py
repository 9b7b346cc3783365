"""Activations."""

import numpy as np

from tokenplane import Array, BufferSpec, InvalidInputError
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import MAX_MERGED_WIDTH, TILE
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
        return self._merged(self.tensor)

    def heads(self, size: int) -> Tensor:
        if self.tensor is not None and self.tensor.shape[3] == size:
            return self.tensor
        count = self.format.shape[3] // size
        if count == 1:
            return self.rows()
        if size % TILE:  # The op below moves whole tiles.
            by_row = ttnn.reshape(self.rows(), (1, self.format.shape[2], count, size), memory_config=self._chip.dram)
            return ttnn.transpose(by_row, 1, 2)
        return ttnn.experimental.nlp_create_qkv_heads(
            self.rows(), num_heads=count, num_kv_heads=0, transpose_k_heads=False, memory_config=self._chip.dram
        )[0]

    def store(self, result: Tensor) -> None:
        if not self.loose:
            ttnn.copy(self._merged(result), self.tensor)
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

    def _merged(self, tensor: Tensor) -> Tensor:
        _, heads, rows, size = tensor.shape
        if heads == 1:
            return tensor
        if size % TILE:  # The op below moves whole tiles.
            by_row = ttnn.transpose(tensor, 1, 2, memory_config=self._chip.dram)
            return ttnn.reshape(by_row, (1, 1, rows, heads * size))
        if heads * size <= MAX_MERGED_WIDTH:
            return ttnn.experimental.nlp_concat_heads(tensor, memory_config=self._chip.dram)
        # Too wide for one op: merge groups of heads, and put the groups side by side.
        group, dram = max(1, MAX_MERGED_WIDTH // size), self._chip.dram
        parts = []
        for first in range(0, heads, group):
            stop = min(first + group, heads)
            parts.append(self._merged(ttnn.slice(tensor, [0, first, 0, 0], [1, stop, rows, size], memory_config=dram)))
        return ttnn.concat(parts, dim=3, memory_config=dram)
