"""The input buffers of a decoder's steps, and how a plan gets into them."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Buffer, Device, PageTableRequest, PageTableUse, kernels
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.ops import StepInputs
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.embedded_rows import embedded_rows, embedded_widths
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.plan import StepPlan, adapter_rows, rotary_positions, tree_mask
from tokenplane_engine.running.shapes import DraftKind, Feed, Shape
from tokenplane_engine.scheduling.sequence import Chunk


class StepBuffers(BufferStore):
    def __init__(self, device: Device, cache: KVCache, config: ModelConfig, adapters: int, slots: int) -> None:
        """`adapters` is how many the device's tables hold, and `slots` how many states there are."""
        super().__init__(device)
        self._cache = cache
        self._config = config
        self._slots = slots if config.recurrent else 0
        self._adapters = adapters

    def inputs(self, shape: Shape) -> StepInputs:
        cache, rows, indices = self._cache, shape.rows, self.indices
        positions, tree = indices("positions", range(-1, cache.capacity), rows), shape.guesses is DraftKind.TREES
        starts = indices("starts", range(rows + 1), shape.sequences + 1)
        widths = embedded_widths(self._config) if shape.feed is Feed.EMBEDDINGS else {}
        rotary, state = positions, None
        if "cos" in widths:
            rotary = self.row_numbers(rows)
        elif tree or shape.feed is Feed.SHIFTED:
            rotary = indices("rotary_positions", range(-1, cache.capacity), rows)
        if self._slots:
            slots = indices("state_slots", range(-1, self._slots), shape.sequences)
            state = kernels.StateBatch(positions=positions, starts=starts, slots=slots)

        def batch(use: PageTableUse) -> kernels.PagedBatch:
            width = cache.layout.width(use)
            return kernels.PagedBatch(
                positions=positions,
                starts=starts,
                table=indices(f"{use.value}_table", range(-1, cache.allocated_blocks), shape.sequences, width),
                use=use,
            )

        def adapters(name: str, count: int) -> Buffer | None:
            return indices(name, range(-1, self._adapters), count) if self._adapters else None

        live = indices("live", range(rows + 1), 1)
        return StepInputs(
            tokens=indices("tokens", range(self._config.vocab_size), rows),
            live=live,
            write=batch(PageTableUse.DECODE if shape.decode else PageTableUse.PREFILL_WRITE),
            read=batch(PageTableUse.DECODE if shape.decode else PageTableUse.PREFILL_READ),
            rotary_positions=rotary,
            mask=indices("mask", range(2), rows, rows) if tree else None,
            output_rows=None if shape.decode else indices("output_rows", range(rows), shape.outputs),
            live_outputs=live if shape.decode else indices("live_outputs", range(shape.outputs + 1), 1),
            adapters=adapters("adapters", rows),
            output_adapters=None if shape.decode else adapters("output_adapters", shape.outputs),
            state=state,
            zeros=indices("zeros", range(1), rows) if state else None,
            embedded={name: self.activation(name, rows, width, persistent=True) for name, width in widths.items()},
        )

    def upload(self, inputs: StepInputs, chunks: Sequence[Chunk], plan: StepPlan) -> None:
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
            put(inputs.output_rows, plan.output_rows)
            put(inputs.live_outputs, [len(plan.output_rows)])
        if inputs.rotary_positions is not inputs.read.positions and "cos" not in inputs.embedded:
            put(inputs.rotary_positions, rotary_positions(chunks, plan))
        if inputs.mask is not None:
            self._device.write(inputs.mask, tree_mask(chunks, plan))
        if inputs.state is not None:
            put(inputs.state.slots, [chunk.sequence.state_slot for chunk in chunks], -1)
        if inputs.embedded:
            given = embedded_rows(self._config, chunks, plan.starts, rotary_positions(chunks, plan))
            for buffer, rows in zip(inputs.embedded.values(), given, strict=True):
                self._device.write(buffer, rows)
        if inputs.adapters is not None:
            put(inputs.adapters, choices := adapter_rows(chunks, plan))
            if inputs.output_adapters is not None:
                put(inputs.output_adapters, [choices[row] for row in plan.output_rows], -1)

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
