"""Weights."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress

import attrs

from tokenplane import Array, BufferSpec, OutOfMemoryError
from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.product_plans import future_padding, matrix_format
from tokenplane_ttnn.sdk import NotWarm, Tensor, translated, ttnn
from tokenplane_ttnn.storage.base import Storage
from tokenplane_ttnn.storage.resident import Resident


class Matrix(Resident):
    """A weight, as [1, matrices, inputs, outputs]. It is one matrix, or one for each expert or head.

    Its spec does not say how it will be used, so it starts as one matrix, and its first kernel may change that.
    Once it is joined with others it has no tensor, and is the `columns` of their `joint`.
    """

    def __init__(self, chip: Chip, spec: BufferSpec, format: Format, memory: str, tensor: Tensor = None) -> None:
        super().__init__(chip, spec, format, memory, tensor)
        self.joint: JointMatrix | None = None
        self.columns = slice(0, self.spec.shape[0])
        self.may_join = True
        chip.matrices.add(self)
        # The engine sizes its cache by the free memory, before any kernel runs. So joining must not take any more.
        padding = future_padding(chip, format) if tensor is None and memory == "device" else None
        self._reserve = None if padding is None else chip.allocate(padding, memory)

    @property
    def is_banked(self) -> bool:
        return self.format.banked and self.memory == "device"

    def single(self) -> Tensor:
        """The weight as one matrix, which may be banked."""
        self._reserve = None
        return self.tensor if self.format.shape[1] == 1 else self.stacked(1)

    def stacked(self, count: int) -> Tensor:
        """The weight as `count` interleaved matrices."""
        self._reserve = None
        if self.format.shape[1] != count or self.format.banked or self.joint is not None:
            self._restack(count)
        return self.tensor

    def copy(self, source: Storage, source_start: int, start: int, count: int) -> bool:
        """Take all of a weight that is laid out alike, without crossing to the host. Return False if it cannot."""
        if not isinstance(source, Matrix) or source.joint is not None or self.joint is not None:
            return False
        is_whole = count == self.whole_spec.shape[0] == source.whole_spec.shape[0]
        if not is_whole or (source.format, source.memory) != (self.format, self.memory):
            return False
        ttnn.copy(source.tensor, self.tensor)
        return True

    def free(self) -> None:
        """A joint's memory returns with the last of its parts."""
        super().free()
        self.joint = self._reserve = None

    def reallocate(self) -> None:
        """Move to the lowest place in DRAM that has room for a second copy."""
        tensor = self._chip.allocate(self.format, "device")
        ttnn.copy(self.tensor, tensor)
        self.tensor = tensor

    def _restack(self, count: int) -> None:
        """Lay the weight out anew, through the host. It is unchanged if there is no room for the new tensor."""
        if self._chip.capturing:
            raise NotWarm(f"{self.spec} is not laid out as {count} matrices yet")
        outputs, inputs = self.spec.shape
        format = Format((1, count, inputs, outputs // count), self.format.dtype)
        tensor = self._chip.allocate(format, self._home_memory)
        shards, was_moved_to_l1 = self._download(), self._home is not None
        self.format, self.tensor, self.memory, self._home = format, tensor, self._home_memory, None
        self.joint, self.may_join = None, False
        self._upload(shards)
        if was_moved_to_l1:
            self.enter_l1()

    def _upload(self, shards: Sequence[Array]) -> None:
        if self.joint is not None:
            self.joint.replace(self.columns, shards)
            return
        _, count, inputs, outputs = self.format.shape
        super()._upload([shard.reshape(count, outputs, inputs).swapaxes(1, 2) for shard in shards])

    def _download(self) -> list[Array]:
        if self.joint is not None:
            return [shard[self.columns] for shard in self.joint._download()]
        return [shard.swapaxes(2, 3).reshape(self.spec.shape) for shard in self._as_stored(self.tensor)]


class JointMatrix(Matrix):
    """Weights of one input, side by side in one tensor, which replaces theirs. Nothing crosses to the host.

    On a mesh, each chip joins its own shards.
    """

    def __init__(self, chip: Chip, parts: Sequence[Matrix]) -> None:
        self.widths = tuple(part.spec.shape[0] for part in parts)
        outputs, inputs = sum(self.widths), parts[0].spec.shape[1]
        format = matrix_format(chip, inputs, outputs, parts[0].format.dtype)
        tensors = [part.tensor for part in parts]
        if format.banked and all(part.is_banked for part in parts):
            tensor = ttnn.concat(tensors, dim=3, memory_config=chip.memory_config(format, "device"))
        else:  # The op takes operands and a result that are all sharded, or none.
            tensor = ttnn.concat([cores.interleaved(chip, tensor) for tensor in tensors], dim=3)
            tensor = ttnn.to_memory_config(tensor, chip.memory_config(format, "device"))
        spec = parts[0].whole_spec
        spec = attrs.evolve(spec, shape=(sum(part.whole_spec.shape[0] for part in parts), spec.shape[1]))
        super().__init__(chip, spec, format, "device", tensor)
        chip.note_placement()
        for part, width, stop in zip(parts, self.widths, itertools.accumulate(self.widths), strict=True):
            part.free()
            part.joint, part.columns = self, slice(stop - width, stop)

    def replace(self, columns: slice, part: Sequence[Array]) -> None:
        """Write one of its weights."""
        shards = self._download()
        for shard, own in zip(shards, part, strict=True):
            shard[columns] = own
        self._upload(shards)


def join(chip: Chip, parts: Sequence[Matrix]) -> JointMatrix | None:
    """The joint of just these weights, in this order, which is made if need be. None if they must stay apart."""
    if any(part.joint is not None for part in parts):
        return parts[0].joint if _are_one_joint(parts) else None
    if len(set(parts)) < len(parts) or len({(part.format.dtype, part.whole_spec.shard_axis) for part in parts}) > 1:
        return None
    if not all(part.may_join and part.memory == "device" for part in parts):
        return None
    if chip.capturing:
        raise NotWarm(f"{parts[0].spec} is not joined with its neighbours yet")
    address = parts[0].tensor.buffer_address()
    try:
        with translated("joining weights"):
            joint = JointMatrix(chip, parts)
    except OutOfMemoryError:
        for part in parts:
            part.may_join = False
        return None
    with suppress(OutOfMemoryError), translated("moving a weight"):
        _close_gap(chip, address)
    return joint


def _close_gap(chip: Chip, address: int) -> None:
    """Move the next weight down into the gap that another has left at `address`.

    One gap is too small for a joint. Left apart, the gaps of all layers would take the room of a step's activations.
    """
    in_dram = [matrix for matrix in chip.matrices if matrix.tensor is not None and matrix.memory == "device"]
    above = {start: matrix for matrix in in_dram if (start := matrix.tensor.buffer_address()) > address}
    if not above:
        return
    start = min(above)
    next_weight = above[start]
    next_weight.reallocate()
    if next_weight.tensor.buffer_address() > start:  # It was larger than the gap, which its own place has now joined.
        next_weight.reallocate()


def _are_one_joint(parts: Sequence[Matrix]) -> bool:
    joint = parts[0].joint
    if joint is None or any(part.joint is not joint for part in parts):
        return False
    return [part.columns.stop for part in parts] == list(itertools.accumulate(joint.widths))
