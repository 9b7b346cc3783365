"""One chip's share of a kernel: the same kernel over buffers of one chip's shapes, and the exchanges around it."""

from collections.abc import Callable

import attrs
import numpy as np

from tokenplane import Array, Buffer, BufferSpec, kernels, plan_shards
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.mesh import collectives
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import ROW, Form, Mirrored, Rows

_MASK = Form("bfloat16", True, lambda holds: holds.reshape(1, 1, -1, 1))


def is_sharded(kernel: kernels.Kernel) -> bool:
    return any(buffer.spec.shard_axis is not None for buffer in kernel.buffers)


def shares_of(chip: Chip, kernel: kernels.Kernel) -> list["Share"] | None:
    """The share of each basic part of a kernel. None if a buffer that must be exchanged is not held as rows."""
    shares = [Share(chip, part) for part in kernel.decompose() or [kernel]]
    return shares if all(share.can_exchange for share in shares) else None


def fused_share(kernel: kernels.Kernel, shares: list["Share"]) -> kernels.Kernel | None:
    """One chip's share of a fused kernel. None if its parts must run apart, with an exchange between them."""
    if kernel.decompose() is None or any(share.exchanged for share in shares):
        return None
    own = {buffer: local for share in shares for buffer, local in share.buffers.items()}
    return kernel.with_buffers(own.__getitem__)


class Share:
    """Making one runs nothing on the chips."""

    def __init__(self, chip: Chip, whole: kernels.Kernel) -> None:
        self._chip = chip
        self._whole = whole
        self._plan = plan_shards(whole, chip.count)
        self.exchanged: list[Buffer] = []
        """The buffers that the kernel takes on another axis than their own. Each has a temporary in its place."""
        self.buffers = {buffer: self._on_one_chip(buffer) for buffer in whole.buffers}
        self.can_exchange = all(isinstance(buffer.handle, Rows) for buffer in self.exchanged)

    @property
    def kernel(self) -> kernels.Kernel:
        local = self._whole.with_buffers(self.buffers.__getitem__)
        if self._plan.is_sum and isinstance(local, kernels.Linear):
            return attrs.evolve(local, bias=None)  # It is added to the sum.
        return local

    def run(self, launch: Callable[[kernels.Kernel], None]) -> None:
        for buffer in self.exchanged:
            if buffer in self._whole.reads:
                exchange = collectives.own_columns if buffer in self._plan.axes else collectives.all_gather
                self.buffers[buffer].handle.store(exchange(self._chip, buffer.handle.rows()))
        launch(self.kernel)
        for buffer in self.exchanged:
            if buffer in self._whole.writes:
                buffer.handle.store(self._combined(buffer, self.buffers[buffer].handle.rows()))

    def _combined(self, out: Buffer, results: Tensor) -> Tensor:
        """The chips' results, on the axis of `out`."""
        chip, whole = self._chip, self._whole
        if not self._plan.is_sum:
            exchange = collectives.all_gather if out in self._plan.axes else collectives.own_columns
            return exchange(chip, results)
        if isinstance(whole, kernels.Embedding):  # A chip has looked up some row of its own for every id.
            holds = whole.ids.handle.on_each_chip(_holds_row, whole.table.shape[0] // chip.count)
            results = ttnn.where(holds.form(_MASK), results, 0.0)
        is_whole = out.spec.shard_axis is None
        total = collectives.all_reduce(chip, results) if is_whole else collectives.reduce_scatter(chip, results)
        if not isinstance(whole, kernels.Linear) or whole.bias is None:
            return total
        bias = whole.bias.handle if is_whole else whole.bias.handle.on_each_chip(_own_run, chip.count)
        return ttnn.add(total, bias.form(ROW))

    def _on_one_chip(self, buffer: Buffer) -> Buffer:
        """The buffer that stands for `buffer` in one chip's kernel."""
        spec, plan, whole = buffer.spec, self._plan, self._whole
        if plan.is_sum and isinstance(whole, kernels.Embedding) and buffer is whole.ids:
            rows = whole.table.shape[0] // self._chip.count
            ids = buffer.handle.on_each_chip(_row_in_shard, rows)
            return Buffer(attrs.evolve(spec, bounds=range(rows)), ids, buffer.device)
        is_term = plan.is_sum and buffer in whole.writes
        if plan.axes.get(buffer) == spec.shard_axis and not is_term:  # It is stored as the kernel takes it.
            if spec.shard_axis is None:
                return buffer
            return Buffer(spec.shard(self._chip.count), buffer.handle, buffer.device)

        *rest, width = spec.shape
        if buffer in plan.axes:
            width //= self._chip.count
        spec = attrs.evolve(spec, shape=(*rest, width), shard_axis=None)
        if isinstance(buffer.handle, Mirrored) and buffer not in whole.writes:  # The host can cut it.
            return Buffer(spec, buffer.handle.on_each_chip(_own_run, self._chip.count), buffer.device)
        self.exchanged.append(buffer)
        return Buffer(spec, self._temporary(spec), buffer.device)

    def _temporary(self, spec: BufferSpec) -> Rows:
        rows, width = spec.shape[0], spec.shape[-1]
        scratch = BufferSpec(shape=(rows, width), dtype=spec.dtype, scratch=True, name=spec.name)
        return Rows(self._chip, scratch, Format((1, 1, rows, width), spec.dtype), "device")


def _own_run(array: Array, index: int, chips: int) -> Array:
    """Chip `index`'s equal part of the last axis."""
    return np.split(array, chips, axis=-1)[index]


def _row_in_shard(ids: Array, index: int, rows: int) -> Array:
    return ids % rows


def _holds_row(ids: Array, index: int, rows: int) -> Array:
    return np.asarray(ids // rows == index)
