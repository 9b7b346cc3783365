"""The buffers that steps share: one for each name and shape, made when it is first needed."""

from typing import Any

import numpy as np

from tokenplane import Buffer, BufferSpec, Device, PageTableRequest, PageTableUse, Purpose, kernels
from tokenplane_engine.models.ops import StepInputs
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.plan import StepPlan
from tokenplane_engine.running.shapes import Shape


class StepBuffers:
    def __init__(self, device: Device, cache: KVCache, vocab_size: int) -> None:
        self._device = device
        self._cache = cache
        self._vocab_size = vocab_size
        self._made: dict[tuple[Any, ...], Buffer] = {}
        self._contents: dict[Buffer, Any] = {}  # What each input was last written from.

    def activation(self, name: str, rows: int, width: int) -> Buffer:
        """Scratch, but for the logits, which the host may read after the step."""
        dtype = self._device.capabilities.activation_dtype
        return self.get(name, (rows, width), dtype, Purpose.ACTIVATION, scratch=name != "logits")

    def get(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        purpose: Purpose,
        *,
        scratch: bool = False,
        bounds: range | None = None,
    ) -> Buffer:
        key = (name, shape, bounds)
        if key not in self._made:
            spec = BufferSpec(name=name, shape=shape, dtype=dtype, purpose=purpose, scratch=scratch, bounds=bounds)
            self._made[key] = self._device.allocate(spec)
        return self._made[key]

    def inputs(self, shape: Shape) -> StepInputs:
        cache, rows = self._cache, shape.rows

        def indices(name: str, bounds: range, *sizes: int) -> Buffer:
            return self.get(name, sizes, "int32", Purpose.INPUT, bounds=bounds)

        def batch(use: PageTableUse) -> kernels.PagedBatch:
            width = cache.layout.width(use)
            return kernels.PagedBatch(
                positions=indices("positions", range(-1, cache.capacity), rows),
                starts=indices("starts", range(rows + 1), shape.sequences + 1),
                table=indices(f"{use.value}_table", range(-1, cache.allocated_blocks), shape.sequences, width),
                use=use,
            )

        live = indices("live", range(rows + 1), 1)
        return StepInputs(
            tokens=indices("tokens", range(self._vocab_size), rows),
            live=live,
            write=batch(PageTableUse.DECODE if shape.decode else PageTableUse.PREFILL_WRITE),
            read=batch(PageTableUse.DECODE if shape.decode else PageTableUse.PREFILL_READ),
            output_rows=None if shape.decode else indices("output_rows", range(rows), shape.outputs),
            live_outputs=live if shape.decode else indices("live_outputs", range(shape.outputs + 1), 1),
        )

    def upload(self, inputs: StepInputs, plan: StepPlan) -> None:
        put = self.put
        put(inputs.tokens, plan.tokens)
        put(inputs.read.positions, plan.positions)
        put(inputs.read.starts, plan.starts)
        put(inputs.live, [plan.live])
        if self._contents.get(inputs.read.table) != plan.pages:
            self._put_table(inputs.read, plan)
            self._contents[inputs.read.table] = plan.pages
        if inputs.output_rows is not None:
            self._put_table(inputs.write, plan)
            put(inputs.output_rows, plan.output_rows + [0] * (inputs.output_rows.shape[0] - len(plan.output_rows)))
            put(inputs.live_outputs, [len(plan.output_rows)])

    def put(self, buffer: Buffer, values: list[Any]) -> None:
        """Write `values`, unless the buffer holds them already."""
        if self._contents.pop(buffer, None) != values:
            self._device.write(buffer, values)
        self._contents[buffer] = values

    def _put_table(self, batch: kernels.PagedBatch, plan: StepPlan) -> None:
        self._contents.pop(batch.table, None)
        sequences = batch.table.shape[0]
        blocks = np.zeros((sequences, max(map(len, plan.pages), default=0)), np.int32)
        spans = np.zeros((sequences, 2), np.int32)
        for row, pages in enumerate(plan.pages):
            blocks[row, : len(pages)] = pages
            spans[row] = plan.spans[row]
        request = PageTableRequest(
            use=batch.use, layout=self._cache.layout, blocks=blocks, first_positions=spans[:, 0], lengths=spans[:, 1]
        )
        self._device.write(batch.table, self._device.fill_page_table(request))
