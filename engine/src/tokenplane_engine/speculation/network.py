"""Runs a drafter's layers that need no KV cache: rows go in from the host, and results come back to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_engine.models.ops import Projection, RowOps
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.program import Program
from tokenplane_engine.speculation.drafter import Workshop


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
    def __init__(self, workshop: Workshop, emit: Callable[[RowOps], Sequence[Buffer]], count: int = 1) -> None:
        """`emit` writes the layers, and returns any logits. Of each row of those, the `count` likeliest come back."""
        self._workshop = workshop
        self._emit = emit
        self._count = count
        self._buffers = BufferStore(workshop.device)
        self._built: dict[int, _Built] = {}

    def run(self, tokens: Sequence[int] = (), **given: Array) -> Answers:
        device, rows = self._workshop.device, len(next(iter(given.values())))
        size = 1 << (rows - 1).bit_length()
        built = self._built.get(size) or self._built.setdefault(size, self._build(size))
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


def residual_head(ops: RowOps, x: Buffer, blocks: Sequence[Projection], head: Projection) -> Buffer:
    """Blocks of `x + SiLU(Linear x)`, and then a vocabulary projection."""
    for block in blocks:
        x = ops.add("state", x, ops.activate("silu", *ops.project(x, block)))
    return ops.project(x, head)[0]
