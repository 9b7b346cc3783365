"""Runs a graph that has no cache, such as an embedding model or a vision tower, over sequences that are packed."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from tokenplane import Array, Buffer, Device, kernels
from tokenplane_engine.graph.compiler import CompiledStep, Compiler, Labels, StepKind
from tokenplane_engine.graph.recording import Graph, StepInput
from tokenplane_engine.layers.rope import RotaryTable
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.program import Program, capture_all, require_native
from tokenplane_engine.running.rotary_tables import upload_rotary_table
from tokenplane_engine.weights.split_matrix import Matrix

_FEWEST_ROWS = 32

Outputs = dict[str, Array]
"""The graph's outputs by name, in float32 and without padding."""


@attrs.frozen(kw_only=True)
class EncoderBatch:
    """The sequences of one step, one after the other."""

    lengths: Sequence[int]
    ids: Mapping[StepInput, Array] = attrs.Factory(dict)
    """For each kind of id that the graph looks up in a table, the id of every row."""
    rows: Mapping[str, Array] = attrs.Factory(dict)
    """The graph's inputs by name, each [rows, width]."""
    output_rows: Sequence[int] = ()
    """For a runner that is `trimmed`: the one row of each sequence whose outputs are wanted."""


class _Step(NamedTuple):
    compiled: CompiledStep
    inputs: Mapping[tuple[StepInput, bool], Buffer]
    """By what each holds, and by whether it is for the output rows."""
    program: Program


class _LastingStore(BufferStore):
    """Its activations keep their contents while other steps run, which scratch buffers need not."""

    def activation(
        self, name: str, rows: int, width: int, *, persistent: bool = False, sharded: bool = False
    ) -> Buffer:
        return super().activation(name, rows, width, persistent=True, sharded=sharded)


def padded_rows(rows: int) -> int:
    """Return the size of the step that takes so many rows, which is a power of two."""
    return max(_FEWEST_ROWS, 1 << (rows - 1).bit_length())


def _step_sizes(max_rows: int) -> Iterator[int]:
    """Yield each size of step, up to the one that takes `max_rows`."""
    rows = _FEWEST_ROWS
    while rows <= padded_rows(max_rows):
        yield rows
        rows *= 2


class EncoderRunner:
    """Compiles a graph once for each size of step, and runs it. Only the engine's thread may use it."""

    def __init__(
        self,
        device: Device,
        graph: Graph,
        weights: Mapping[str, Matrix],
        *,
        max_sequences: int,
        max_length: int = 0,
        trimmed: bool = False,
        traced: bool = True,
        labels: Labels = Labels.LAYERS,
    ) -> None:
        """`max_length` sizes the graph's rotary tables, if it has any.

        If it is `trimmed`, what follows the last attention runs only on one row of each sequence.
        """
        self.replays = 0
        self._device = device
        self._compiler = Compiler(graph, weights, labels=labels)
        self._outputs = list(graph.outputs)
        self._max_sequences = max_sequences
        self._max_length = max_length
        self._trimmed = trimmed
        self._traced = traced
        self._store = BufferStore(device)
        self._steps: dict[int, _Step] = {}
        self._table_rows = {
            node.operands["ids"]: node.operands["table"].shape[0]
            for node in graph.nodes
            if node.kernel is kernels.Embedding
        }
        self._rotary = {
            table: upload_rotary_table(device, table, max_length, with_long=False)
            for table in dict.fromkeys(graph.operands(RotaryTable))
        }

    @property
    def captures(self) -> int:
        return sum(step.program.trace is not None for step in list(self._steps.values()))

    def run(self, batch: EncoderBatch) -> Outputs:
        """Run a step, and wait for it. Its buffers and its trace are kept for the next step of its size."""
        step = self._step(padded_rows(sum(batch.lengths)))
        self._upload(step, batch)
        if step.program.run():
            self.replays += 1
        return self._read(step, batch)

    def run_by_layer(self, batch: EncoderBatch) -> Generator[None, None, Outputs]:
        """Run a step that takes long, and pause after each attention so that others can run. Return its outputs.

        Its buffers are its own, and are freed when the generator ends or is closed. It does not pause on a device
        that captures only before serving, since a replay there may overwrite buffers that came later.
        """
        may_pause = self._device.capabilities.capture_anytime
        store = _LastingStore(self._device)
        try:
            step = self._build(store, padded_rows(sum(batch.lengths)), len(batch.lengths))
            self._upload(step, batch)
            for kernel in step.compiled.kernels:
                self._device.launch(kernel)
                if may_pause and isinstance(kernel, kernels.PackedAttention):
                    self._device.wait()
                    yield
            return self._read(step, batch)
        finally:
            store.free()

    def warm_up(self, batch: EncoderBatch, max_rows: int) -> None:
        """Run a small batch in each size of step up to `max_rows`, which compiles and traces them all."""
        for rows in _step_sizes(max_rows):
            step = self._step(rows)
            self._upload(step, batch)
            step.program.run()
        if not self._device.capabilities.capture_anytime:  # Only now has every step its buffers, and has run.
            capture_all([step.program for step in self._steps.values()], may_fail=True)
        self._device.wait()

    def reserve(self, max_rows: int) -> None:
        """Allocate the buffers of each size of step up to `max_rows`, and run none."""
        for rows in _step_sizes(max_rows):
            self._step(rows)

    def check_kernels(self) -> None:
        """With fallbacks off, refuse a graph that needs one now, and not in its first request."""
        require_native(self._device, self._step(_FEWEST_ROWS).compiled.kernels)

    def _step(self, rows: int) -> _Step:
        if rows not in self._steps:
            self._steps[rows] = self._build(self._store, rows, min(rows, self._max_sequences))
        return self._steps[rows]

    def _build(self, store: BufferStore, rows: int, sequences: int) -> _Step:
        outputs = padded_rows(sequences) if self._trimmed else rows
        inputs: dict[tuple[StepInput, bool], Buffer] = {}
        allocate = partial(self._allocate_input, store, rows, sequences, outputs)

        def bind(operand: Any, trimmed: bool) -> Any:
            if isinstance(operand, RotaryTable):
                return self._rotary[operand]
            if not isinstance(operand, StepInput):
                return operand
            inputs[operand, trimmed] = allocate(operand, trimmed)
            return inputs[operand, trimmed]

        compiled = self._compiler.compile(StepKind(trimmed=self._trimmed), rows, outputs, store, bind)
        return _Step(compiled, inputs, Program(self._device, compiled.kernels, traced=self._traced))

    def _allocate_input(
        self, store: BufferStore, rows: int, sequences: int, outputs: int, kind: StepInput, trimmed: bool
    ) -> Buffer:
        name = f"output_{kind.name.lower()}" if trimmed else kind.name.lower()
        own_rows = outputs if trimmed else rows
        if kind is StepInput.LIVE:
            return store.indices(name, range(own_rows + 1), 1)
        if kind is StepInput.SEQUENCE_STARTS:
            return store.indices(name, range(rows + 1), sequences + 1)
        limits = {
            StepInput.ZEROS: 1,
            StepInput.ROW_NUMBERS: rows,
            StepInput.OUTPUT_ROWS: rows,
            StepInput.ROTARY_POSITIONS: self._max_length,
            **self._table_rows,
        }
        return store.indices(name, range(limits[kind]), own_rows)

    def _upload(self, step: _Step, batch: EncoderBatch) -> None:
        starts = np.cumsum([0, *batch.lengths])
        live = int(starts[-1])
        contents: dict[StepInput, Any] = {
            StepInput.SEQUENCE_STARTS: starts,
            StepInput.ZEROS: [],
            StepInput.ROW_NUMBERS: np.arange(live),
            StepInput.OUTPUT_ROWS: batch.output_rows,
            StepInput.ROTARY_POSITIONS: np.arange(live) - np.repeat(starts[:-1], batch.lengths),
            **batch.ids,
        }
        for (kind, trimmed), buffer in step.inputs.items():
            contents[StepInput.LIVE] = [len(batch.output_rows) if trimmed else live]
            padding = live if kind is StepInput.SEQUENCE_STARTS else 0
            data = np.full(buffer.shape, padding, np.int32)
            data[: len(contents[kind])] = contents[kind]
            self._device.write(buffer, data)
        for name, rows in batch.rows.items():
            buffer = step.compiled.buffers[name]
            self._device.write(buffer, np.pad(rows, ((0, buffer.shape[0] - live), (0, 0))))

    def _read(self, step: _Step, batch: EncoderBatch) -> Outputs:
        rows = len(batch.output_rows) if self._trimmed else sum(batch.lengths)
        buffers = step.compiled.buffers
        return {name: np.asarray(self._device.read(buffers[name], stop=rows), np.float32) for name in self._outputs}
