"""The inputs that steer sampling. The host keeps them, and sends the chip what a launch needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenplane import Array, Buffer, BufferSpec, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.sampling.folding import Fold, joined_rows
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Mirrored


class Input(Mirrored):
    """An input with no bounds. If `Sample` takes it as a table, each of its rows gets a folded tensor of its own.

    ttnn transfers whole tensors only, and looks up rows of bfloat16 only. So a new request then sends just its
    own row. The rows that a launch uses are joined, and stay so for as long as the next launches use the same.
    """

    def __init__(self, chip: Chip, spec: BufferSpec) -> None:
        super().__init__(chip, spec)
        self._table_rows: list[Tensor] = []
        self._sent: set[int] = set()
        self._joined: dict[int, Tensor] = {}
        """By the number of rows."""
        self._choices: Sequence[int] = []
        """The rows that were joined last."""
        self._counted_in: Fold | None = None
        """Set while those rows' own tensors lack what `count` has added."""

    def joined(self, fold: Fold, choices: Sequence[int], *, warms_up: bool) -> Tensor:
        """The chosen rows, folded. A choice of -1 gives zeros."""
        format, unsent = self._row_format(fold), set(choices) - self._sent - {-1}
        if not self._table_rows:
            self._table_rows = [self._chip.allocate(format, "device") for _ in range(self.spec.shape[0])]
        if fold.rows not in self._joined:
            self._joined[fold.rows] = self._chip.allocate(Format(fold.shape, self.spec.dtype), "device")
        joined = self._joined[fold.rows]
        if choices == self._choices and not unsent and not warms_up:
            return joined

        self._put_back()
        for row in unsent:
            self._chip.upload(self._table_rows[row], format, fold.padded(self.array[row]))
            self._sent.add(row)
        # Each place has its own zeros, since ttnn compiles a join anew for each pattern of repeated operands.
        parts = [_zeros(fold, joined.dtype) if row < 0 else self._table_rows[row] for row in choices]
        ttnn.copy(joined_rows(parts), joined)
        self._choices = choices
        return joined

    def count(self, fold: Fold, tokens: Array, *, warms_up: bool) -> None:
        """Add 2 at each token, to the rows that were joined last and to the host's copy. A token of -1 adds nothing."""
        rows, joined = np.array(self._choices), self._joined[fold.rows]
        is_counted = (rows >= 0) & (tokens >= 0)
        is_drawn = ttnn.eq(fold.columns(), fold.per_row(np.where(is_counted, tokens, -1)), dtype=ttnn.int32)
        ttnn.add(ttnn.add(joined, is_drawn), is_drawn, output_tensor=joined)
        self.array[rows[is_counted], tokens[is_counted]] += 2
        self._counted_in = fold
        if warms_up:  # What `_put_back` runs.
            for place in range(fold.rows):
                ttnn.copy(fold.row(joined, place), self._chip.temporary(self._row_format(fold)))

    def write(self, data: Array, start: int) -> None:
        super().write(data, start)
        written = range(start, start + len(data))
        self._sent = {row for row in self._sent if row not in written}

    def free(self) -> None:
        super().free()
        self._table_rows.clear()
        self._joined.clear()

    def _put_back(self) -> None:
        """Bring each row's own tensor up to date."""
        if fold := self._counted_in:
            for place, row in enumerate(self._choices):
                if row in self._sent:
                    ttnn.copy(fold.row(self._joined[fold.rows], place), self._table_rows[row])
        self._counted_in = None

    def _row_format(self, fold: Fold) -> Format:
        return Format(fold.row_shape, self.spec.dtype)


def contents(buffer: Buffer) -> Array:
    """A copy of a small buffer. Only for an activation does that wait for the chip."""
    array: Array = buffer.handle.read(0, buffer.shape[0])
    return array


def live_rows(k: kernels.RowKernel) -> Array:
    """Whether each row is live."""
    rows = k.out.shape[0]
    return np.arange(rows) < (rows if k.live is None else contents(k.live)[0])


def scatter(chip: Chip, k: kernels.Scatter) -> None:
    """Change the host's copy of `out`, and write that.

    Ops take indices in several forms, which the host derives and checks, so the host has to know every entry.
    """
    indices, values = contents(k.updates).astype(np.int64).T
    row_size = k.out.shape[1] if len(k.out.shape) > 1 else 1
    is_valid = (indices >= 0) & (indices < k.out.shape[0] * row_size)
    if k.source is not None:
        is_valid &= (values >= 0) & (values < k.source.shape[0])
        values = contents(k.source).take(values, mode="clip")
    if (bounds := k.out.spec.bounds) is not None:
        is_valid &= (values >= bounds.start) & (values < bounds.stop)
    indices, values = indices[is_valid], values[is_valid]
    if not len(indices):
        return
    first, last = int(indices.min()) // row_size, int(indices.max()) // row_size
    changed = k.out.handle.read(first, last + 1)
    changed.flat[indices - first * row_size] = values
    chip.forget_shared()
    k.out.handle.write(changed, first)


def _zeros(fold: Fold, dtype: Any) -> Tensor:
    """A folded row. `zeros_like` would send integers from the host."""
    return ttnn.lt(fold.columns(), fold.columns(), dtype=dtype)
