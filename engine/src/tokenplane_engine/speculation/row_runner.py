"""Runs a drafter's graph that needs no KV cache: rows go in from the host, and results come back to it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenplane import DTYPES, Array, Buffer, kernels
from tokenplane_engine.device_limits import most_that_fit
from tokenplane_engine.graph.compiler import Compiler, StepKind
from tokenplane_engine.graph.recording import Graph, StepInput
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.program import Program
from tokenplane_engine.speculation.drafter import DrafterContext
from tokenplane_engine.weights.split_matrix import Matrix


class Candidates(NamedTuple):
    """The likeliest tokens of each row of some logits, as [rows, count]. A row that was not finite has -1."""

    ids: Array
    probabilities: Array


class _Pass(NamedTuple):
    """The graph, compiled for one number of rows."""

    program: Program
    buffers: Mapping[str, Buffer]
    tokens: Buffer
    live: Buffer
    selections: Mapping[str, kernels.TopK]


class RowRunner:
    """Use `outputs` for a graph that gives rows, and `candidates` for one that gives logits."""

    def __init__(self, context: DrafterContext, graph: Graph, weights: Mapping[str, Matrix], top_k: int = 0) -> None:
        """With `top_k`, each output is logits, of which the device finds so many likeliest tokens."""
        self._context = context
        self._device = context.device
        self._graph = graph
        self._compiler = Compiler(graph, weights, labels=context.labels)
        self._top_k = top_k
        self._buffers = BufferStore(context.device)
        self._passes: dict[int, _Pass] = {}
        widest = max(buffer.width for buffer in self._compiler.activation_buffers(1, 1))
        row_bytes = widest * DTYPES[self._device.capabilities.activation_dtype].itemsize
        most_rows = most_that_fit(self._device, max(row_bytes, 4 * top_k), 1 << 30)
        self._rows_per_pass = 1 << (most_rows.bit_length() - 1)

    def outputs(self, tokens: Sequence[int] = (), **given: Array) -> dict[str, Array]:
        """Return each of the graph's outputs, as float32 rows."""
        parts: dict[str, list[Array]] = {name: [] for name in self._graph.outputs}
        for start in self._starts(given):
            done, rows = self._run(start, tokens, given)
            for name, found in parts.items():
                found.append(self._device.read(done.buffers[name], stop=rows).astype(np.float32))
        return {name: np.concatenate(found) for name, found in parts.items()}

    def candidates(self, **given: Array) -> list[Candidates]:
        """Return the likeliest tokens of each of the graph's outputs."""
        ids: dict[str, list[Array]] = {name: [] for name in self._graph.outputs}
        probabilities: dict[str, list[Array]] = {name: [] for name in self._graph.outputs}
        for start in self._starts(given):
            done, rows = self._run(start, (), given)
            for name, selection in done.selections.items():
                ids[name].append(self._device.read(selection.out, stop=rows))
                probabilities[name].append(self._device.read(selection.probabilities, stop=rows))
        return [Candidates(np.concatenate(ids[name]), np.concatenate(probabilities[name])) for name in ids]

    def _starts(self, given: Mapping[str, Array]) -> range:
        """Return the first row of each pass. There are several if the device's largest buffer cannot hold all rows."""
        return range(0, len(next(iter(given.values()))), self._rows_per_pass)

    def _run(self, start: int, tokens: Sequence[int], given: Mapping[str, Array]) -> tuple[_Pass, int]:
        own = slice(start, start + self._rows_per_pass)
        rows = len(next(iter(given.values()))[own])
        padded = 1 << (rows - 1).bit_length()  # A power of two, so that a few traces serve every count.
        if padded not in self._passes:
            self._passes[padded] = self._compile(padded)
        step = self._passes[padded]
        self._buffers.put(step.tokens, list(tokens[own]))
        self._buffers.put(step.live, [rows])
        for name, data in given.items():
            self._device.write(step.buffers[name], data[own])
        step.program.run()
        return step, rows

    def _compile(self, rows: int) -> _Pass:
        tokens = self._buffers.indices("tokens", range(self._context.target.vocab_size), rows)
        live = self._buffers.indices("live", range(rows + 1), 1)

        def bind(operand: Any, trimmed: bool) -> Any:
            if isinstance(operand, StepInput):
                return {StepInput.TOKENS: tokens, StepInput.LIVE: live}[operand]
            return operand

        compiled = self._compiler.compile(StepKind(), rows, rows, self._buffers, bind)
        selections = {}
        if self._top_k:
            for name in self._graph.outputs:
                selections[name] = self._buffers.top_k(compiled.buffers[name], self._top_k, live, f"{name}.")
                self._buffers.put(selections[name].temperatures, [], 1.0)
        program = Program(self._device, [*compiled.kernels, *selections.values()], traced=self._context.traced)
        return _Pass(program, compiled.buffers, tokens, live, selections)
