"""A matrix that a network declares whole, and a GGUF file holds in pieces, each with a type of its own."""

from collections.abc import Sequence

import attrs
import numpy as np

from tokenplane import Array, QuantizedArray
from tokenplane_engine.checkpoints.tensors import Rows, Weight
from tokenplane_engine.graph.parameters import RowPart


@attrs.frozen(kw_only=True, eq=False)
class _PackedWeight(Weight):
    """Rows of one piece keep that piece's format. The whole matrix is floats, if the pieces' formats differ."""

    whole: Weight
    pieces: Sequence[Weight]
    sources: Array
    """For each row, its number among the rows of all the pieces."""

    def rows(self, rows: Rows) -> Weight:
        if self.load is not self.whole.load:  # It is a changed copy, of which the pieces know nothing.
            return super().rows(rows)
        wanted = self.sources[rows]
        start = 0
        for piece in self.pieces:
            stop = start + piece.shape[0]
            if start <= wanted.min() and wanted.max() < stop:
                return piece.rows(wanted - start)
            start = stop
        return self.whole.rows(rows)


def packed(pieces: Sequence[Weight], places: Sequence[RowPart]) -> Weight:
    """Make one matrix of `pieces`. `places` gives the rows that each of them fills."""
    sources = np.argsort(np.r_[tuple(place.rows() for place in places)])
    whole = _concatenated(pieces).rows(sources)
    return _PackedWeight(**attrs.asdict(whole, recurse=False), whole=whole, pieces=pieces, sources=sources)


def _concatenated(pieces: Sequence[Weight]) -> Weight:
    shape = (sum(piece.shape[0] for piece in pieces), pieces[0].shape[1])
    format, dtype = pieces[0].format, pieces[0].dtype
    if format and all(piece.format == format for piece in pieces):

        def load() -> QuantizedArray:
            each = [piece.load().arrays for piece in pieces]
            arrays = {name: np.concatenate([one[name] for one in each]) for name in format.layout(shape)}
            return QuantizedArray(format=format, **arrays)

        return Weight.quantized(format, shape, load)
    if any(piece.dtype != dtype for piece in pieces):
        dtype = np.dtype(np.float32)
    floats = [piece.widened() for piece in pieces]
    return Weight(shape=shape, dtype=dtype, load=lambda: np.concatenate([one.load().astype(dtype) for one in floats]))
