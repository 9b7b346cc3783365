"""The chunks of one step, arranged so that most work on them needs no loop in Python."""

from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree


class Schedule:
    """Holds a step's chunks, and each field of theirs as a column."""

    __slots__ = ("chunks", "drafts", "is_decode", "outputs", "rows", "sequences", "starts")

    sequences: tuple[TokenSequence, ...]
    starts: tuple[int, ...]
    rows: tuple[int, ...]
    outputs: tuple[int, ...]
    drafts: tuple[DraftTree | None, ...]

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        columns = zip(*chunks, strict=False) if chunks else [()] * len(Chunk._fields)
        self.sequences, self.starts, self.rows, self.outputs, self.drafts = columns
        self.is_decode = self.rows.count(1) == self.outputs.count(1) == len(chunks)
        """Whether every chunk is one row, whose logits are wanted."""

    def leading_decodes(self) -> int:
        """Return how many of the first chunks are one row, whose logits are wanted."""
        if self.is_decode:
            return len(self.chunks)
        return next(index for index, rows in enumerate(self.rows) if rows != 1 or not self.outputs[index])
