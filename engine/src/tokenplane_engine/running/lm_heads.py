"""LM heads that are bound at run time. Traces know one buffer, into which each step's head is copied."""

import numpy as np

from tokenplane import Array, Device, InvalidInputError, checks
from tokenplane_engine.checkpoints.quantize import convert
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.weights.split_matrix import Matrix, allocate_like, copy_matrix, write_matrix


class LMHeads:
    """Holds the heads, and gives each its turn. Head None is the model's own.

    If there are no others, `current` is that one, and nothing is ever copied.
    """

    def __init__(self, device: Device, own: Matrix, count: int, vocab_size: int, vocab_map: Array | None) -> None:
        self._device = device
        self._count = count
        self.are_swappable = count > 0
        self.shape = (vocab_size, own.shape[1])
        self._vocab_map = vocab_map
        self._stored: dict[int | None, Matrix] = {None: own}
        for index in range(count):
            self._stored[index] = allocate_like(device, own, f"lm_head.{index}")
        self.current = allocate_like(device, own, "lm_head.current") if count else own
        self._wanted = own
        self._in_current = None if count else own
        self._turns: dict[int | None, int] = {None: 0}  # When each bound head last had a step.
        self._clock = 0
        self.switch()

    def prepare(self, index: int, weight: object) -> Array:
        """Check a head, on any thread, and return the rows that `bind` takes."""
        self._check_index(index)
        try:
            rows = np.asarray(weight).astype(np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidInputError(f"an LM head must be an array of numbers: {error}") from None
        if rows.shape == self.shape and self._vocab_map is not None:
            rows = rows[self._vocab_map]
        if rows.shape != self.current.shape:
            raise InvalidInputError(f"an LM head must have shape {list(self.shape)}, not {list(rows.shape)}")
        checks.require(np.isfinite(rows).all(), "an LM head must be finite")
        return rows

    def bind(self, index: int, rows: Array) -> None:
        head = self._stored[index]
        if self._in_current is head:
            self._in_current = None
        write_matrix(self._device, head, convert(rows, head.spec.quantization))
        self._turns.setdefault(index, 0)

    def check_bound(self, heads: tuple[int, ...]) -> None:
        for index in heads:
            self._check_index(index)
            checks.require(index in self._turns, f"lm_head {index} is not bound: call bind_lm_head first")

    def select(self, schedule: Schedule) -> Schedule:
        """Choose the head that has waited longest, and return the part of a step that wants it. A step has one head."""
        if not self.are_swappable:
            return schedule
        wanted = [sequence.lm_head for sequence in schedule.sequences]
        head = min(wanted, key=self._turns.__getitem__)
        self._clock += 1
        self._turns[head] = self._clock
        self._wanted = self._stored[head]
        return schedule.of({sequence for sequence in schedule.sequences if sequence.lm_head == head})

    def switch(self) -> None:
        """Put the chosen head where the traces read it."""
        if self._in_current is not self._wanted:
            self._in_current = None
            copy_matrix(self._device, self._wanted, self.current)
            self._in_current = self._wanted

    def _check_index(self, index: int) -> None:
        if not (checks.is_integer(index) and 0 <= index < self._count):
            raise InvalidInputError(f"lm_head {index!r:.20} is not below max_lm_heads, which is {self._count}")
