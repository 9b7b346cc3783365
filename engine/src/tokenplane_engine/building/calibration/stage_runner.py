"""Runs some of a graph's nodes on a device, which holds only their weights, and only while they run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import attrs
import numpy as np

from tokenplane import (
    Array,
    Buffer,
    BufferSpec,
    Device,
    PagedKVCacheConfig,
    PageGeometry,
    PageTableRequest,
    PageTableUse,
    Purpose,
    QuantizedArray,
    kernels,
)
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.caches.sizing import block_spec
from tokenplane_engine.caches.specs import StateSpec
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.checkpoints.widening import format_on_device, widen
from tokenplane_engine.graph.compiler import Compiler, StepKind
from tokenplane_engine.graph.ops import CacheOperand, CacheRole
from tokenplane_engine.graph.recording import Graph, Node, StepInput, Value
from tokenplane_engine.graph.splitting import split_experts
from tokenplane_engine.layers.rope import RotaryTable
from tokenplane_engine.models.description import DecoderDescription
from tokenplane_engine.running.rotary_tables import upload_rotary_table
from tokenplane_engine.weights.split_matrix import Matrix
from tokenplane_engine.weights.upload import load_weights

Rows = Mapping[Value | StepInput, Array]
"""For each value, a row for each token. `StepInput.TOKENS` has the tokens' ids."""


@attrs.frozen
class StageRunner:
    """Each run of `window` rows is one step, and one sequence."""

    device: Device
    model: DecoderDescription
    window: int

    def run(
        self, nodes: Sequence[Node], tensors: Mapping[str, Weight], given: Rows, wanted: Collection[Value]
    ) -> dict[Value, Array]:
        """Return those of the `wanted` values that `nodes` compute."""
        count = len(next(iter(given.values())))
        computed = [node.out for node in nodes if node.out and node.out in wanted]
        results = {value: np.empty((count, value.width), np.float32) for value in computed}
        for index, step in enumerate(self.steps(nodes, tensors, given, wanted)):
            for value, rows in step.items():
                results[value][index * self.window :][: len(rows)] = rows
        return results

    def steps(
        self, nodes: Sequence[Node], tensors: Mapping[str, Weight], given: Rows, wanted: Collection[Value]
    ) -> Iterator[dict[Value, Array]]:
        """Yield the same, one step at a time. The last step may be short only if the nodes work row by row."""
        device = self.device
        graph = _graph_of(nodes, wanted)
        if limit := device.capabilities.max_buffer_bytes:
            graph = split_experts(graph, limit)
        with ExitStack() as guard:
            weights = self._upload(graph.weights(tensors), guard)
            buffers = _StepBuffers(device, self.model, self.window, guard)
            step = Compiler(graph, weights).compile(StepKind(), self.window, self.window, buffers, buffers.bind)
            count = len(next(iter(given.values())))
            for start in range(0, count, self.window):
                rows, live = slice(start, start + self.window), min(self.window, count - start)
                device.write(buffers.bind(StepInput.LIVE), [live])
                if StepInput.TOKENS in given:
                    device.write(buffers.bind(StepInput.TOKENS), given[StepInput.TOKENS][rows])
                for name, value in graph.inputs.items():
                    device.write(step.buffers[name], given[value][rows])
                for kernel in step.kernels:
                    device.launch(kernel)
                yield {value: device.read(step.buffers[name], stop=live) for name, value in graph.outputs.items()}

    def _upload(self, weights: Mapping[str, Weight], guard: ExitStack) -> dict[str, Matrix]:
        matrices = load_weights(self.device, {name: self._storable(one) for name, one in weights.items()}, None)
        for matrix in matrices.values():
            if isinstance(matrix, Buffer):
                guard.enter_context(matrix)
                continue
            for part in matrix.parts:
                for buffer in filter(None, (part.weight, part.pick, part.place)):
                    guard.enter_context(buffer)
        return matrices

    def _storable(self, weight: Weight) -> Weight:
        """Widen a matrix whose format the device lacks. Left to `load_weights`, that would warn at every stage."""
        if weight.format is None:
            return weight
        format = format_on_device(weight.format, self.device.capabilities)
        if format is None:
            return weight.widened()
        return Weight.quantized(format, weight.shape, lambda: widen(cast(QuantizedArray, weight.load()), format))


def _graph_of(nodes: Sequence[Node], wanted: Collection[Value]) -> Graph:
    computed = dict.fromkeys(node.out for node in nodes if node.out)
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in computed)
    return Graph(
        nodes=tuple(nodes),
        inputs={f"input.{index}": value for index, value in enumerate(read)},
        outputs={f"output.{index}": value for index, value in enumerate(computed) if value in wanted},
        prompt_inputs={},
        marks={},
    )


class _StepBuffers:
    """The buffers of a step that holds one whole sequence. They are freed when `guard` exits."""

    def __init__(self, device: Device, model: DecoderDescription, rows: int, guard: ExitStack) -> None:
        self._device = device
        self._model = model
        self._rows = rows
        self._guard = guard
        self._bound: dict[Any, Any] = {}
        block_size = device.capabilities.default_block_size
        self._blocks = ceil_div(rows, block_size)
        geometry = PageGeometry(
            block_size=block_size,
            model_max_sequence_length=rows,
            physical_num_blocks=self._blocks,
            max_prefill_chunk_size=rows,
        )
        self._layout = device.resolve_page_layout(geometry)
        self._allocated_blocks = self._blocks + device.spare_blocks(geometry, self._layout)
        self._positions = self._indices("positions", range(-1, rows), np.arange(rows))
        self._starts = self._indices("starts", range(rows + 1), [0, rows])

    def activation(self, name: str, rows: int, width: int, *, persistent: bool, sharded: bool) -> Buffer:
        assert not sharded, "calibration runs on one chip"
        dtype = self._device.capabilities.activation_dtype
        return self._allocate(BufferSpec(name=name, shape=(rows, width), dtype=dtype, scratch=not persistent))

    def bind(self, operand: Any, trimmed: bool = False) -> Any:
        """Return what a kernel takes in the place of one of the graph's operands."""
        if not isinstance(operand, StepInput | CacheOperand | RotaryTable | StateSpec):
            return operand
        if operand not in self._bound:
            self._bound[operand] = self._make(operand)
        return self._bound[operand]

    def _make(self, operand: StepInput | CacheOperand | RotaryTable | StateSpec) -> Any:
        if isinstance(operand, StepInput):
            return self._step_input(operand)
        if isinstance(operand, StateSpec):
            return self._allocate(BufferSpec(name="state", shape=(1, *operand.shape), purpose=operand.purpose))
        if isinstance(operand, RotaryTable):
            is_long = self._rows > (self._model.short_context or self._rows)
            table = upload_rotary_table(self._device, operand.long if is_long else operand, self._rows, with_long=False)
            return self._guard.enter_context(table)
        if operand.role is CacheRole.WRITE_BATCH:
            return self._paged_batch(PageTableUse.PREFILL_WRITE)
        if operand.role is CacheRole.READ_BATCH:
            return self._paged_batch(PageTableUse.PREFILL_READ)
        return self._cache(operand)

    def _step_input(self, which: StepInput) -> Any:
        rows = self._rows
        if which is StepInput.TREE_MASK:
            return None
        if which is StepInput.ROTARY_POSITIONS:
            return self._positions
        if which is StepInput.STATE_BATCH:
            slots = self._indices("state_slots", range(-1, 1), [0])
            return kernels.StateBatch(positions=self._positions, starts=self._starts, slots=slots)
        bounds, contents = {
            StepInput.TOKENS: (range(self._model.vocab_size), [0] * rows),
            StepInput.LIVE: (range(rows + 1), [rows]),
            StepInput.POSITION_IDS: (range(rows), list(range(rows))),
            StepInput.ZEROS: (range(1), [0] * rows),
        }[which]
        return self._indices(which.name.lower(), bounds, contents)

    def _cache(self, operand: CacheOperand) -> Buffer:
        dtypes = self._device.capabilities.kv_dtypes
        widest_range = next((name for name in ("float32", "bfloat16") if name in dtypes), None)
        block = block_spec(self._device, operand.spec, PagedKVCacheConfig(dtype=widest_range))
        shape = (self._allocated_blocks, *block.shape[1:])
        buffer = self._allocate(attrs.evolve(block, shape=shape, name=operand.role.name.lower()))
        self._device.write(buffer, np.zeros(shape, np.float32))
        return buffer

    def _paged_batch(self, use: PageTableUse) -> kernels.PagedBatch:
        request = PageTableRequest(
            use=use,
            layout=self._layout,
            blocks=np.arange(self._blocks, dtype=np.int32)[None],
            first_positions=np.zeros(1, np.int32),
            lengths=np.full(1, self._rows, np.int32),
        )
        table = self._indices(use.value, range(-1, self._allocated_blocks), self._device.fill_page_table(request))
        return kernels.PagedBatch(positions=self._positions, starts=self._starts, table=table, use=use)

    def _indices(self, name: str, bounds: range, contents: Array | list[int]) -> Buffer:
        spec = BufferSpec(name=name, shape=np.shape(contents), dtype="int32", purpose=Purpose.INPUT, bounds=bounds)
        buffer = self._allocate(spec)
        self._device.write(buffer, contents)
        return buffer

    def _allocate(self, spec: BufferSpec) -> Buffer:
        return self._guard.enter_context(self._device.allocate(spec))
