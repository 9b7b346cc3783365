"""Runs a drafter's layers that need no KV cache: rows go in from the host, and results come back to it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tokenplane import Array, Buffer, Purpose, kernels
from tokenplane_engine.device_limits import most_that_fit
from tokenplane_engine.models.ops import Projection, RowOps
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.program import Program
from tokenplane_engine.speculation.drafter import DrafterContext


class Answers(NamedTuple):
    exposed: dict[str, Array]
    likeliest: list[tuple[Array, Array]]
    """For each buffer of logits, the ids and the probabilities, [rows, count]. A row that was not finite has -1."""


class _Built(NamedTuple):
    program: Program
    ops: RowOps
    tokens: Buffer
    live: Buffer
    selections: list[kernels.TopK]


class Network:
    def __init__(self, workshop: DrafterContext, emit: Callable[[RowOps], Sequence[Buffer]], count: int = 1) -> None:
        """`emit` writes the layers, and returns any logits. Of each row of those, the `count` likeliest come back."""
        self._workshop = workshop
        self._emit = emit
        self._count = count
        self._buffers = BufferStore(workshop.device)
        self._built: dict[int, _Built] = {}

    def run(self, tokens: Sequence[int] = (), **given: Array) -> Answers:
        """Run the rows, in several passes if the device's largest buffer cannot hold them all."""
        rows = len(next(iter(given.values())))
        rows_per_pass = self._rows_per_pass(rows)
        if rows <= rows_per_pass:
            return self._run_pass(tokens, given)
        passes = []
        for start in range(0, rows, rows_per_pass):
            own = slice(start, start + rows_per_pass)
            passes.append(self._run_pass(tokens[own], {name: data[own] for name, data in given.items()}))
        return _joined(passes)

    def _rows_per_pass(self, rows: int) -> int:
        device = self._workshop.device
        if device.capabilities.max_buffer_bytes is None:
            return rows
        most = most_that_fit(device, self._widest_row_bytes, _padded(rows))
        return 1 << (most.bit_length() - 1)

    @functools.cached_property
    def _widest_row_bytes(self) -> int:
        specs = [buffer.spec for kernel in self._program_for(1).program.kernels for buffer in kernel.buffers]
        return max(spec.nbytes for spec in specs if spec.purpose is Purpose.ACTIVATION)

    def _program_for(self, rows: int) -> _Built:
        if rows not in self._built:
            self._built[rows] = self._build(rows)
        return self._built[rows]

    def _run_pass(self, tokens: Sequence[int], given: Mapping[str, Array]) -> Answers:
        device, rows = self._workshop.device, len(next(iter(given.values())))
        built = self._program_for(_padded(rows))
        self._buffers.put(built.tokens, list(tokens))
        self._buffers.put(built.live, [rows])
        for name, data in given.items():
            device.write(built.ops.given[name], data)
        built.program.run()
        return Answers(
            {name: device.read(buffer, stop=rows).astype(np.float32) for name, buffer in built.ops.exposed.items()},
            [(device.read(top.out, stop=rows), device.read(top.probabilities, stop=rows)) for top in built.selections],
        )

    def _build(self, rows: int) -> _Built:
        buffers, workshop = self._buffers, self._workshop
        tokens = buffers.indices("tokens", range(workshop.target.config.vocab_size), rows)
        live = buffers.indices("live", range(rows + 1), 1)
        ops = RowOps(tokens, live, buffers, workshop.labels)
        selections = [buffers.top_k(logits, self._count, live, f"{logits.spec.name}.") for logits in self._emit(ops)]
        for selection in selections:
            buffers.put(selection.temperatures, [], 1.0)
        program = Program(workshop.device, [*ops.kernels, *selections], traced=workshop.traced)
        return _Built(program, ops, tokens, live, selections)


def _padded(rows: int) -> int:
    """The next power of two, so that a few traces serve every count."""
    return 1 << (rows - 1).bit_length()


def _joined(passes: Sequence[Answers]) -> Answers:
    exposed = {name: np.concatenate([one.exposed[name] for one in passes]) for name in passes[0].exposed}
    likeliest = []
    for of_one_head in zip(*(one.likeliest for one in passes), strict=True):
        ids, probabilities = zip(*of_one_head, strict=True)
        likeliest.append((np.concatenate(ids), np.concatenate(probabilities)))
    return Answers(exposed, likeliest)


def residual_head(ops: RowOps, x: Buffer, blocks: Sequence[Projection], head: Projection) -> Buffer:
    """Blocks of `x + SiLU(Linear x)`, and then a vocabulary projection."""
    for block in blocks:
        x = ops.add("state", x, ops.activate("silu", *ops.project(x, block)))
    return ops.project(x, head)[0]
