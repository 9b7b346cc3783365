"""Which slot of the recurrent state each running sequence has."""

from collections.abc import Collection

from tokenplane_engine.scheduling.sequence import TokenSequence


class StateSlots:
    """There is one for each sequence that may run, so a sequence that is admitted always finds one."""

    def __init__(self, count: int) -> None:
        self._free = dict.fromkeys(reversed(range(count)))
        self.copies: list[tuple[int, int]] = []
        """Slots to copy before the next step, as (source, target). The caller empties it."""

    def take(self, sequence: TokenSequence) -> None:
        sequence.state_slot, _ = self._free.popitem()

    def release(self, sequence: TokenSequence) -> None:
        if sequence.state_slot >= 0:
            self._free[sequence.state_slot], sequence.state_slot = None, -1

    def inherit(self, forks: list[tuple[TokenSequence, TokenSequence]], ended: Collection[TokenSequence]) -> None:
        """Give each child its parent's state. The first child of a parent that ends takes the slot itself."""
        sources = {child: parent.state_slot for parent, child in forks}
        for sequence in ended:
            self.release(sequence)
        for child, source in sources.items():
            if source in self._free:
                del self._free[source]
                child.state_slot = source
        for child, source in sources.items():
            if child.state_slot < 0:
                self.take(child)
                self.copies.append((source, child.state_slot))
