"""The part of a prompt that is given as embeddings."""

import hashlib

import attrs
import numpy as np

from tokenplane import Array

NO_ROWS = np.zeros((1, 0, 0), np.float32)


@attrs.define(kw_only=True, eq=False)
class Embedded:
    length: int
    """Of the whole prompt."""
    indices: Array
    """The places in the prompt that `rows` stand for, in order."""
    rows: Array = NO_ROWS
    """float32 [1 + deepstack features, indices, hidden size]: the embeddings, then each feature.

    A prompt with pictures has them from when the tower has run until its request ends.
    """
    positions: Array | None
    """[3, length]: time, height and width."""
    shift: int
    """Past the prompt, a token's rotary position less its place in the sequence."""

    def within(self, start: int, stop: int) -> tuple[Array, Array]:
        """Return the indices in that range, and their rows."""
        first, last = np.searchsorted(self.indices, (start, stop))
        return self.indices[first:last], self.rows[:, first:last]

    def digest(self, start: int, stop: int) -> bytes:
        """Hash what sets those positions apart from the same tokens with no embeddings."""
        indices, rows = self.within(start, stop)
        positions = b"" if self.positions is None else self.positions[:, start:stop].tobytes()
        return hashlib.sha256(repr(rows.shape).encode() + indices.tobytes() + rows.tobytes() + positions).digest()
