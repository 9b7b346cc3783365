"""Moves a decode step's inputs on by one token, on the device."""

import numpy as np

from tokenplane import Buffer, Device, Purpose, kernels
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.program import Program


class Advance:
    """Makes each row's token the one that was just chosen, and its position the next. The host writes nothing."""

    def __init__(
        self, device: Device, store: BufferStore, tokens: Buffer, positions: Buffer, chosen: Buffer, *, traced: bool
    ) -> None:
        assert positions.spec.bounds is not None
        self._device = device
        self._count = -1
        shape, capacity = (tokens.shape[0], 2), positions.spec.bounds.stop
        self._same_rows, self._to_values, self._moves = (
            store.get(f"advance.{name}", shape, "int32", Purpose.INPUT) for name in ("same_rows", "to_values", "moves")
        )
        successors = store.get("successors", (capacity,), "int32", Purpose.INPUT)
        device.write(successors, np.arange(1, capacity + 1))
        step = [
            kernels.Scatter(out=tokens, updates=self._same_rows, source=chosen, label="advance.tokens"),
            # `Scatter` does no arithmetic. So each position becomes the value of a move, which looks up its successor.
            kernels.Scatter(out=self._moves, updates=self._to_values, source=positions, label="advance.moves"),
            kernels.Scatter(out=positions, updates=self._moves, source=successors, label="advance.positions"),
        ]
        self._program = Program(device, step, traced=traced)

    def warm_up(self) -> None:
        """Run it once on no rows, and trace it."""
        if self._count < 0:
            self.prepare(0).launch()
        if self._program.traced and self._program.trace is None:
            self._program.capture()

    def prepare(self, count: int) -> Program:
        """Return what advances the first `count` rows."""
        if count != self._count:
            self._count = -1
            rows = np.arange(self._moves.shape[0])
            indices = np.where(rows < count, rows, -1)
            self._device.write(self._same_rows, np.stack([indices, rows], axis=1))
            self._device.write(self._to_values, np.stack([np.where(rows < count, 2 * rows + 1, -1), rows], axis=1))
            self._device.write(self._moves, np.stack([indices, rows], axis=1))
            self._count = count
        return self._program
