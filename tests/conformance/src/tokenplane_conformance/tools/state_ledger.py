"""How far each slot's sequence has come, so that `--check` can tell a state that was lost, shared or advanced twice."""

from collections import defaultdict
from collections.abc import Callable

from tokenplane import Array, Buffer, Purpose, kernels
from tokenplane_conformance.tools.page_ledger import CheckError, check_rows, kernel_name

_EMPTY, _TRUSTED = -1, -2  # What the host has put in a slot may be any position's.


class StateLedger:
    def __init__(self) -> None:
        self._next: dict[Buffer, dict[int, int]] = defaultdict(dict)

    def forget(self, state: Buffer) -> None:
        self._next.pop(state, None)

    def positions(self, buffer: Buffer, slots: range) -> list[int]:
        """The position at which each slot's sequence goes on. It is empty for a buffer that is no state."""
        return [self._next[buffer].get(slot, _EMPTY) for slot in slots] if _is_state(buffer) else []

    def note(self, buffer: Buffer, slots: range, positions: list[int] | None = None) -> None:
        """The slots are copies of ones at `positions`, or else come from the host."""
        if _is_state(buffer):
            self._next[buffer].update(zip(slots, positions or [_TRUSTED] * len(slots), strict=True))

    def admit(self, kernel: kernels.StateKernel, read: Callable[[Buffer], Array]) -> None:
        """Check that each sequence goes on where its slot stopped, and note where it will stop now."""
        batch, name, known = kernel.batch, kernel_name(kernel), self._next[kernel.state]
        positions, starts = read(batch.positions), read(batch.starts)
        check_rows(name, positions, starts)
        advanced: dict[int, int] = {}
        for slot, rows, first in batch.spans(positions, starts, read(batch.slots)):
            if slot in advanced:
                raise CheckError(f"{name}: two sequences both advance slot {slot}")
            if first and (held := known.get(slot, _EMPTY)) not in (first, _TRUSTED):
                state = "holds nothing" if held == _EMPTY else f"holds the state before position {held}"
                raise CheckError(f"{name}: a sequence goes on at position {first} from slot {slot}, which {state}")
            advanced[slot] = first + rows.stop - rows.start
        known.update(advanced)


def _is_state(buffer: Buffer) -> bool:
    return buffer.spec.purpose in (Purpose.RECURRENT_STATE, Purpose.CONV_STATE)
