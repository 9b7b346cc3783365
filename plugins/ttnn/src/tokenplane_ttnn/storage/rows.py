"""Activations."""

from typing import Any

import numpy as np

from tokenplane import Array, BufferSpec, InvalidInputError
from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.heads import can_merge_row_heads, merge_heads, merge_row_heads, split_heads, swap_heads_and_rows
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage.joint_result import JointResult
from tokenplane_ttnn.storage.resident import Resident


class Rows(Resident):
    """What kernels compute, as [1, 1, rows, width].

    Scratch that must outlive a replay is pinned, and is then held as any other activation is. Loose scratch is
    whichever tensor an op last returned, and is converted only when a kernel asks for another form. The forms are:

    - rows, [1, 1, rows, width], which in a small step may be width-sharded;
    - heads, [1, heads, rows, head size], as prefill takes them;
    - row heads, [1, rows, heads, head size], as decode takes them, which may be height-sharded;
    - a part of a `JointResult`.
    """

    def __init__(self, chip: Chip, spec: BufferSpec, format: Format, memory: str) -> None:
        super().__init__(chip, spec, format, memory)
        self.loose = spec.scratch
        self._is_row_heads = False
        self._part: tuple[JointResult, int] | None = None

    # Its forms

    def rows(self) -> Tensor:
        """Interleaved rows."""
        return self._keep(cores.interleaved(self._chip, self.any_rows(), self.memory))

    def any_rows(self) -> Tensor:
        """Rows, interleaved or width-sharded, for an op that takes both."""
        if self._part is not None:
            result, index = self._part
            return self._keep(result.rows(index))
        if self.tensor is None:
            raise InvalidInputError(f"{self.spec} is scratch, and has no value in this step")
        return merge_heads(self._chip, self._swapped() if self._is_row_heads else self.tensor)

    def shards(self, config: Any = None) -> Tensor:
        """Width-sharded rows: as `config` says, or else on whichever cores cost the least."""
        if self._is_row_heads and can_merge_row_heads(self._chip, self.tensor):
            rows = merge_row_heads(self._chip, self.tensor)
        else:
            rows = self.any_rows()
        if config is None and not rows.is_sharded():
            width = self.format.shape[3]
            count = cores.cores_for_width(self._chip, width)
            assert count is not None, "only a width that can be spread is asked for in shards"
            config = cores.width_shards(self._chip, width, count)
        return self._keep(rows if config is None else cores.sharded_as(rows, config))

    def heads(self, size: int) -> Tensor:
        """Interleaved heads."""
        if self._part is not None and self._part[0].has_heads(size):
            result, index = self._part
            return self._keep(result.heads(index, size))
        if self.tensor is not None and self.tensor.shape[3] == size:
            return self._swapped() if self._is_row_heads else cores.interleaved(self._chip, self.tensor)
        return split_heads(self._chip, self.rows(), size)

    def has_row_heads(self, size: int) -> bool:
        """Whether `row_heads` needs no transpose."""
        if self._part is not None:
            return self._part[0].has_row_heads(size)
        return self._is_row_heads and self.tensor.shape[3] == size

    def row_heads(self, size: int) -> Tensor:
        """Row heads, interleaved or height-sharded."""
        if not self.has_row_heads(size):
            return swap_heads_and_rows(self._chip, self.heads(size))
        if self._part is not None:
            result, index = self._part
            self._hold(result.row_heads(index, size), is_row_heads=True)
        return self.tensor

    # A kernel's result

    def store(self, result: Tensor) -> None:
        """Take rows or heads."""
        if self.loose:
            self._hold(self._placed(result))
        else:
            ttnn.copy(merge_heads(self._chip, result), self.tensor)

    def store_row_heads(self, result: Tensor) -> None:
        if self.loose:
            self._hold(self._placed(result), is_row_heads=True)
        else:
            self.store(swap_heads_and_rows(self._chip, cores.interleaved(self._chip, result)))

    def store_part(self, result: JointResult, index: int) -> None:
        if self.loose:
            self._hold(None)
            self._part = result, index
        else:
            self.store(result.rows(index))

    # Where it lies

    @property
    def sharded_tensor(self) -> Tensor | None:
        """What `spill` would move."""
        tensor = self.tensor if self._part is None else self._part[0].tensor
        return tensor if tensor is not None and tensor.is_sharded() else None

    def spill(self) -> None:
        """Move a sharded value to DRAM."""
        if self._part is not None:
            self._part[0].spill()
        elif self.tensor is not None:
            self.tensor = cores.interleaved(self._chip, self.tensor)

    def pin(self) -> None:
        if self.loose:
            value = self.any_rows() if self._has_value else None
            self._hold(self._chip.allocate(self.format, self._home_memory))
            self.loose = False
            if value is not None:
                self.store(value)
            if self.memory != self._home_memory:
                super().enter_l1()

    def write(self, data: Array, start: int) -> None:
        self.pin()  # The host writes scratch between two parts of a split step.
        super().write(data, start)

    def free(self) -> None:
        super().free()
        self._hold(None)

    def enter_l1(self) -> None:
        if self.loose:
            self.memory = "l1"
            self._chip.note_placement()
        else:
            super().enter_l1()

    def leave_l1(self) -> None:
        super().leave_l1()
        if self.loose and self._has_value:
            self.store(self.rows())

    @property
    def _has_value(self) -> bool:
        return self.tensor is not None or self._part is not None

    def _hold(self, tensor: Tensor, *, is_row_heads: bool = False) -> None:
        self.tensor, self._is_row_heads, self._part = tensor, is_row_heads, None

    def _keep(self, tensor: Tensor) -> Tensor:
        """Remember a conversion to rows or heads, since the next kernel is likely to want the same."""
        if self.loose:
            self._hold(tensor)
        return tensor

    def _placed(self, result: Tensor) -> Tensor:
        wanted = self._chip.memories[self.memory]
        if result.is_sharded() or result.memory_config() == wanted:
            return result
        return ttnn.to_memory_config(result, wanted)

    def _swapped(self) -> Tensor:
        return swap_heads_and_rows(self._chip, cores.interleaved(self._chip, self.tensor))

    def _download(self) -> list[Array]:
        if not self._has_value:
            return [np.zeros(self.spec.shape, self.format.host_dtype)] * self.shard_count
        if self._part is not None or self._is_row_heads or self.tensor.is_sharded():
            self.rows()
        return [shard.swapaxes(1, 2).reshape(self.spec.shape) for shard in self._as_stored(self.tensor)]
