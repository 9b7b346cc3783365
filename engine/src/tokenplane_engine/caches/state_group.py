"""The slots of a hybrid's recurrent state: one for each running sequence, and more for saved states.

A recurrent state cannot be wound back, so a prefix hit can only end where a copy of the state was saved.
For the same reason, a state is backed up before draft tokens advance it.
This is bookkeeping on the host. `storage.py` holds the states themselves.
"""

from collections.abc import Sequence

from tokenplane_engine.caches.block_group import BlockKeys
from tokenplane_engine.caches.block_pool import BlockPool


def slots_per_sequence(*, speculates: bool) -> int:
    """Return the slots that a running sequence needs: its state's, and with speculation one for a backup."""
    return 2 if speculates else 1


class StateGroup:
    """The first `running` slots are for sequences, so one that is admitted always finds one.

    `saved` more follow, and then, with speculation, a backup for each of the first.
    """

    def __init__(self, running: int, saved: int = 0) -> None:
        self.copies: list[tuple[int, int]] = []
        """Slots to copy before the next step, as (source, target), in order. The engine empties it."""
        self.saves: list[tuple[int, int]] = []
        """The same for the states to save, which the engine copies straight after the step."""
        self._free = dict.fromkeys(reversed(range(running)))
        self._first_saved = running
        self._first_backup = running + saved
        self._saved = BlockPool(saved)  # Nothing holds its slots, so the least recently used is the one replaced.

    def take(self) -> int:
        """Return a free slot. It needs no clearing, because the kernels start a sequence from zero."""
        slot, _ = self._free.popitem()
        return slot

    def release(self, slot: int) -> None:
        self._free[slot] = None

    def inherit(self, parents: Sequence[int]) -> list[int]:
        """Return a slot for each child, with its parent's state. A parent's slot that is free passes to one child."""
        slots: dict[int, int] = {}
        for child, parent in enumerate(parents):
            if parent in self._free:
                del self._free[parent]
                slots[child] = parent
        for child, parent in enumerate(parents):
            if child not in slots:
                slots[child] = self.take()
                self.copies.append((parent, slots[child]))
        return [slots[child] for child in range(len(parents))]

    def back_up(self, slot: int) -> None:
        self.copies.append((slot, self._first_backup + slot))

    def restore_backup(self, slot: int) -> None:
        self.copies.append((self._first_backup + slot, slot))

    def longest_hit(self, keys: BlockKeys, limit: int) -> int:
        """Return the most blocks, up to `limit`, after which a sequence's state is saved."""
        return next((blocks for blocks in range(limit, 0, -1) if self._saved.has(keys(blocks - 1))), 0)

    def save(self, slot: int, key: bytes) -> bool:
        """Keep a copy of a state under the key of the block that it has just finished. True if there was none yet."""
        if self._saved.has(key):
            self._touch(key)
            return False
        claimed = self._saved.claim([], 1)
        if not claimed:
            return False
        self.saves.append((slot, self._first_saved + claimed[0]))
        self._saved.publish(claimed[0], key)
        self._saved.release(claimed)
        return True

    def restore(self, slot: int, key: bytes) -> None:
        self.copies.append((self._first_saved + self._touch(key), slot))

    def discard(self, key: bytes) -> None:
        self._saved.discard(key)

    def discard_all(self) -> None:
        """Forget every saved state, and those that were still to be saved."""
        self.saves.clear()
        self._saved = BlockPool(self._saved.size)

    def _touch(self, key: bytes) -> int:
        """Return a saved state's number, and make it the most recently used."""
        found = self._saved.find([key])
        self._saved.claim(found, 0)
        self._saved.release(found)
        return found[0]
