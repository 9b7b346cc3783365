"""Runs a kernel on several chips, each over its own storage. This is the definition of tensor parallelism."""

from collections.abc import Sequence

import attrs
import numpy as np

from tokenplane import Array, Buffer, BufferSpec, ShardPlan, kernels, plan_shards
from tokenplane_reference.kernels import IMPLEMENTATIONS
from tokenplane_reference.storage import Storage, array_of


class Mesh:
    """The chips of one device. Values pass between them only in `all_gather` and `all_reduce`."""

    def __init__(self, chips: int) -> None:
        self.chips = chips

    def run(self, kernel: kernels.Kernel) -> None:
        plan = plan_shards(kernel, self.chips)
        operands = {buffer: self._on_each_chip(buffer, kernel, plan) for buffer in kernel.buffers}
        for chip in range(self.chips):
            own = {buffer: on_each[chip] for buffer, on_each in operands.items()}
            local = self.term_of(kernel, own, chip) if plan.is_sum else kernel.with_buffers(own.__getitem__)
            IMPLEMENTATIONS[type(local)](local)
            if plan.is_sum and isinstance(kernel, kernels.Embedding):
                array_of(own[kernel.out])[self._owners(kernel, chip) != chip] = 0
        for buffer in kernel.writes:
            if not _is_used_as_stored(buffer, kernel, plan):
                self._store(buffer, [array_of(result) for result in operands[buffer]], plan)

    def all_gather(self, shards: Sequence[Array]) -> Array:
        """Join the chips' columns, in the chips' order."""
        return np.concatenate(shards, axis=-1)

    def all_reduce(self, terms: Sequence[Array]) -> Array:
        """Add up the chips' terms, in float32."""
        return np.asarray(np.sum(terms, axis=0))

    def term_of(self, kernel: kernels.Kernel, own: dict[Buffer, Buffer], chip: int) -> kernels.Kernel:
        """The kernel that computes one chip's term of a sum, over that chip's buffers."""
        if isinstance(kernel, kernels.Embedding):
            rows = own[kernel.table].shape[0]
            ids = array_of(own[kernel.ids]) % rows
            own = own | {kernel.ids: _temporary(kernel.ids, attrs.evolve(kernel.ids.spec, bounds=range(rows)), ids)}
        local = kernel.with_buffers(own.__getitem__)
        if isinstance(local, kernels.Experts):
            return attrs.evolve(local, first_expert=local.first_expert + chip * len(local.held))
        if isinstance(local, kernels.Linear) and chip > 0:
            return attrs.evolve(local, bias=None)
        return local

    def _owners(self, kernel: kernels.Embedding, chip: int) -> Array:
        """For each id, as `chip` has them, the chip that holds its row."""
        ids: Array = kernel.ids.handle.on_chip[chip].array
        return ids // (kernel.table.shape[0] // self.chips)

    def _on_each_chip(self, buffer: Buffer, kernel: kernels.Kernel, plan: ShardPlan) -> list[Buffer]:
        """A buffer as each chip's kernel takes it: the chip's own storage, or else a temporary of the right shape."""
        stored = buffer.handle.on_chip
        if _is_used_as_stored(buffer, kernel, plan):
            return [Buffer(buffer.handle.shard_spec, storage, buffer.device) for storage in stored]
        whole = attrs.evolve(buffer.spec, shard_axis=None)
        if plan.is_sum and buffer in kernel.writes:  # A term is not rounded.
            return [_temporary(buffer, attrs.evolve(whole, dtype="float32")) for _ in stored]
        if buffer in plan.axes:
            columns = [self._slice(storage.array, chip) for chip, storage in enumerate(stored)]
            return [_temporary(buffer, attrs.evolve(whole, shape=own.shape), own) for own in columns]
        gathered = self.all_gather([storage.array for storage in stored]) if buffer in kernel.reads else None
        return [_temporary(buffer, whole, gathered) for _ in stored]

    def _store(self, buffer: Buffer, results: list[Array], plan: ShardPlan) -> None:
        """Bring the chips' results to the buffer's own axis."""
        if plan.is_sum:
            results = [self.all_reduce(results)] * self.chips
        elif buffer in plan.axes:
            results = [self.all_gather(results)] * self.chips
        for chip, (storage, whole) in enumerate(zip(buffer.handle.on_chip, results, strict=True)):
            storage.write(whole if buffer.spec.shard_axis is None else self._slice(whole, chip), 0)

    def _slice(self, whole: Array, chip: int) -> Array:
        return np.split(whole, self.chips, axis=-1)[chip]


def _is_used_as_stored(buffer: Buffer, kernel: kernels.Kernel, plan: ShardPlan) -> bool:
    is_term = plan.is_sum and buffer in kernel.writes
    return plan.axes.get(buffer) == buffer.spec.shard_axis and not is_term


def _temporary(like: Buffer, spec: BufferSpec, contents: Array | None = None) -> Buffer:
    storage = Storage(spec)
    if contents is not None:
        storage.write(contents, 0)
    return Buffer(spec, storage, like.device)
