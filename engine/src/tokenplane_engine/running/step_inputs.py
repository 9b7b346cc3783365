"""The buffers that say what a decoder's step runs: how they are made, bound to a graph's operands, and filled."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, Buffer, Device, PageTableUse, kernels
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.caches.specs import StateSpec
from tokenplane_engine.graph.compiler import StepKind
from tokenplane_engine.graph.ops import CacheOperand, CacheRole
from tokenplane_engine.graph.recording import StepInput
from tokenplane_engine.layers.rope import RotaryTable
from tokenplane_engine.models.description import DecoderDescription
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.page_tables import PageTables
from tokenplane_engine.running.patches import Patches
from tokenplane_engine.running.plan import StepPlan, adapter_rows, rotary_positions, tree_mask
from tokenplane_engine.running.prompt_rows import position_axes, prompt_inputs
from tokenplane_engine.running.rotary_tables import upload_rotary_table
from tokenplane_engine.running.shapes import DraftKind, Feed, Shape
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import Chunk


@attrs.frozen(kw_only=True)
class RowInputs:
    """What row-wise kernels read. A step has one for all its rows, and one for its output rows."""

    live: Buffer
    adapters: Buffer | None
    """Each row's adapter."""
    zeros: Buffer | None


@attrs.frozen(kw_only=True)
class StepInputs:
    """The input buffers of one shape."""

    tokens: Buffer
    positions: Buffer
    starts: Buffer
    rotary_positions: Buffer
    """It is `positions`, except with trees, with longrope, and after a prompt that has positions of its own."""
    position_ids: Buffer | None
    """The rows of a learnt table of positions. Unlike the others, it has no -1."""
    mask: Buffer | None
    output_rows: Buffer | None
    """The rows whose logits are wanted. None means all of them."""
    all_rows: RowInputs
    trimmed: RowInputs
    reads: Mapping[int, kernels.PagedBatch]
    """By cache group, as `writes` is."""
    writes: Mapping[int, kernels.PagedBatch]
    state: kernels.StateBatch | None
    prompt: Mapping[str, Buffer]
    """The graph's prompt inputs. It is empty unless the step holds a prompt's embeddings."""
    prompt_rotary: Mapping[RotaryTable, Buffer]
    """Tables with a row for each row of the step. They stand in for the model's where positions have three axes."""

    @property
    def kind(self) -> StepKind:
        return StepKind(
            trimmed=self.output_rows is not None,
            has_prompt_inputs=bool(self.prompt),
            rotary_is_cache_position=self.rotary_positions is self.positions,
        )


class StepBuffers(BufferStore):
    """Owns the buffers of one decoder's steps, and its rotary tables."""

    def __init__(self, device: Device, cache: Cache, model: DecoderDescription, adapters: int) -> None:
        """`adapters` is how many the device's tables hold."""
        super().__init__(device)
        self._cache = cache
        self._model = model
        self._adapters = adapters
        self._needs_zeros = StepInput.ZEROS in model.graph.operands(StepInput)
        groups = dict.fromkeys(cache.group_of[layer] for layer in model.kv_caches)
        self.patches = Patches(device, self)
        self._page_tables = {
            group: PageTables(device, self, self.patches, cache.block_storage[group], group) for group in groups
        }
        self._fed: tuple[list[int], Array, list[int]] = [], np.zeros(0), []
        """The last tokens that `_feed` was given, with the known ones and the updates that it made of them."""
        self._rotary: dict[RotaryTable, Buffer] = {}
        for table in dict.fromkeys(model.graph.operands(RotaryTable)):
            self._rotary[table] = upload_rotary_table(
                device, table, cache.capacity, with_long=bool(model.short_context)
            )
        self._long_offset = cache.capacity if model.short_context else 0  # Where a long sequence's rows start.

    def inputs(self, shape: Shape) -> StepInputs:
        """Return the buffers of a shape, and allocate those that do not exist yet."""
        model, rows = self._model, shape.rows
        positions = self.indices("positions", range(-1, self._cache.capacity), rows)
        starts = self.indices("starts", range(rows + 1), shape.sequences + 1)
        has_trees = shape.drafts is DraftKind.TREES

        prompt, prompt_rotary = {}, {}
        if shape.feed is Feed.EMBEDDINGS:
            for name, value in model.graph.prompt_inputs.items():
                prompt[name] = self.activation(name, rows, value.width, persistent=True)
            if model.has_position_axes:
                for number, (table, whole) in enumerate(self._rotary.items()):
                    prompt_rotary[table] = self.activation(f"rotary.{number}", rows, whole.shape[1], persistent=True)

        rotary = positions
        if prompt_rotary:
            rotary = self.row_numbers(rows)
        elif has_trees or shape.feed is Feed.SHIFTED or self._long_offset:
            rotary = self.indices("rotary_positions", range(-1, self._long_offset + self._cache.capacity), rows)
        learnt = model.learnt_positions

        state = None
        if model.states and self._cache.state_storage:
            slots = self.indices("state_slots", range(-1, self._cache.state_storage.slots), shape.sequences)
            state = kernels.StateBatch(positions=positions, starts=starts, slots=slots)

        def batches(prefill_use: PageTableUse) -> dict[int, kernels.PagedBatch]:
            use = PageTableUse.DECODE if shape.decode else prefill_use
            return {group: tables.batch(use, positions, starts) for group, tables in self._page_tables.items()}

        all_rows = self._row_inputs("", rows)
        return StepInputs(
            tokens=self.indices("tokens", range(model.vocab_size), rows),
            positions=positions,
            starts=starts,
            rotary_positions=rotary,
            position_ids=self.indices("position_ids", range(learnt), rows) if learnt else None,
            mask=self.indices("mask", range(2), rows, rows) if has_trees else None,
            output_rows=None if shape.decode else self.indices("output_rows", range(rows), shape.outputs),
            all_rows=all_rows,
            trimmed=all_rows if shape.decode else self._row_inputs("output_", shape.outputs),
            reads=batches(PageTableUse.PREFILL_READ),
            writes=batches(PageTableUse.PREFILL_WRITE),
            state=state,
            prompt=prompt,
            prompt_rotary=prompt_rotary,
        )

    def bind(self, inputs: StepInputs, operand: Any, trimmed: bool) -> Any:
        """Return what a kernel takes in the place of one of the graph's operands."""
        if isinstance(operand, StepInput):
            rows = inputs.trimmed if trimmed else inputs.all_rows
            if operand is StepInput.LIVE:  # Nearly every kernel asks for it.
                return rows.live
            return {
                StepInput.TOKENS: inputs.tokens,
                StepInput.ROTARY_POSITIONS: inputs.rotary_positions,
                StepInput.POSITION_IDS: inputs.position_ids,
                StepInput.TREE_MASK: inputs.mask,
                StepInput.STATE_BATCH: inputs.state,
                StepInput.ADAPTERS: rows.adapters,
                StepInput.OUTPUT_ROWS: inputs.output_rows,
                StepInput.ZEROS: rows.zeros,
            }[operand]
        if isinstance(operand, CacheOperand):
            group = self._cache.group_of[operand.spec]
            keys, values = self._cache.block_storage[group].layers[operand.spec]
            return {
                CacheRole.KEYS: keys,
                CacheRole.VALUES: values,
                CacheRole.WRITE_BATCH: inputs.writes[group],
                CacheRole.READ_BATCH: inputs.reads[group],
            }[operand.role]
        if isinstance(operand, RotaryTable):
            return (inputs.prompt_rotary or self._rotary)[operand]
        if isinstance(operand, StateSpec):
            assert self._cache.state_storage is not None
            return self._cache.state_storage.buffers[operand]
        return operand

    def upload(self, inputs: StepInputs, schedule: Schedule, plan: StepPlan, drawn: Buffer | None = None) -> None:
        """Write one step's inputs. What is as the last step left it is skipped.

        `drawn` holds the pending tokens, if the step before is still running.
        """
        try:
            if drawn is None:
                self.put(inputs.tokens, plan.tokens)
            else:
                self._feed(inputs.tokens, plan.tokens, drawn)
            self._upload_rows(inputs, schedule, plan)
            self.patches.launch()
        except BaseException:
            self.patches.discard()
            for tables in self._page_tables.values():
                tables.forget()
            raise

    def _feed(self, buffer: Buffer, tokens: list[int], drawn: Buffer) -> None:
        """Write the tokens that the host knows, and have the device copy the pending ones from `drawn`."""
        if tokens != self._fed[0]:
            known = np.array(tokens, np.int32)
            pending = np.flatnonzero(known < 0)
            updates = np.stack([pending, ~known[pending]], axis=1).reshape(-1).tolist()
            known[pending] = 0
            self._fed = tokens, known, updates
        _, known, updates = self._fed
        self.put(buffer, tokens, data=known)
        if updates:
            self.patches.add(buffer, updates, drawn)

    def _upload_rows(self, inputs: StepInputs, schedule: Schedule, plan: StepPlan) -> None:
        put = self.put
        put(inputs.positions, plan.positions)
        put(inputs.starts, plan.starts)
        put(inputs.all_rows.live, [plan.live])
        for group, tables in self._page_tables.items():
            tables.upload(inputs.reads[group], inputs.writes[group], schedule)
        if inputs.output_rows is not None:
            put(inputs.output_rows, plan.output_rows)
            put(inputs.trimmed.live, [len(plan.output_rows)])
        if inputs.rotary_positions is not inputs.positions and not inputs.prompt_rotary:
            put(inputs.rotary_positions, rotary_positions(schedule.chunks, plan, self._long_offset))
        if inputs.position_ids is not None and (learnt := self._model.learnt_positions):
            # Only a draft model can be asked for a position past its table, and its drafts are then merely poor.
            positions = rotary_positions(schedule.chunks, plan)
            put(inputs.position_ids, [min(max(position, 0), learnt - 1) for position in positions])
        if inputs.mask is not None:
            self._device.write(inputs.mask, tree_mask(schedule.chunks, plan))
        if inputs.state is not None:
            put(inputs.state.slots, [sequence.state_slot for sequence in schedule.sequences], -1)
        if inputs.prompt:
            self._upload_prompt(inputs, schedule.chunks, plan)
        if inputs.all_rows.adapters is not None:
            choices = adapter_rows(schedule, plan)
            put(inputs.all_rows.adapters, choices)
            if inputs.output_rows is not None and inputs.trimmed.adapters is not None:
                put(inputs.trimmed.adapters, [choices[row] for row in plan.output_rows], -1)

    def _upload_prompt(self, inputs: StepInputs, chunks: Sequence[Chunk], plan: StepPlan) -> None:
        for name, rows in prompt_inputs(self._model, chunks, plan).items():
            self._device.write(inputs.prompt[name], rows)
        if inputs.prompt_rotary:
            axes = position_axes(chunks, plan)
            for table, buffer in inputs.prompt_rotary.items():
                self._device.write(buffer, table.at(axes))

    def _row_inputs(self, prefix: str, rows: int) -> RowInputs:
        return RowInputs(
            live=self.indices(f"{prefix}live", range(rows + 1), 1),
            adapters=self.indices(f"{prefix}adapters", range(-1, self._adapters), rows) if self._adapters else None,
            zeros=self.indices("zeros", range(1), rows) if self._needs_zeros else None,
        )
