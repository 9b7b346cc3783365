"""What one step computes."""

from collections.abc import Container, Sequence

from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence


class Schedule:
    """Holds a step's decoding sequences, which come first and take a row each, and its other chunks.

    A step may decode hundreds of sequences. They are kept as two lists, with no object for each.
    """

    __slots__ = ("decodes", "others", "positions", "sequences")

    def __init__(self, others: Sequence[Chunk] = (), decodes: list[TokenSequence] | None = None) -> None:
        self.decodes = decodes = decodes or []
        """Each has only its last token left to compute, and no block beyond that."""
        self.positions = [sequence.computed for sequence in decodes]
        """The position of each one's row."""
        self.others = others
        self.sequences = decodes + [chunk.sequence for chunk in others] if others else decodes
        """All of the step's, in order."""

    @property
    def chunks(self) -> list[Chunk]:
        """A chunk for each sequence."""
        pairs = zip(self.decodes, self.positions, strict=True)
        return [*(Chunk(sequence, position, 1, 1) for sequence, position in pairs), *self.others]

    @property
    def rows(self) -> int:
        return len(self.decodes) + sum(chunk.rows for chunk in self.others)

    def of(self, kept: Container[TokenSequence]) -> "Schedule":
        """Return the part that belongs to the `kept` sequences. The step must not have been committed."""
        others = [chunk for chunk in self.others if chunk.sequence in kept]
        return Schedule(others, [sequence for sequence in self.decodes if sequence in kept])
