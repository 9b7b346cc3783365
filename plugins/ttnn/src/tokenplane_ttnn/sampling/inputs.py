"""The inputs that steer sampling. The host keeps them, and sends the chip what a launch needs."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Array, Buffer, BufferSpec, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.sampling.folding import Fold
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Mirrored


class Input(Mirrored):
    """An input with no bounds. If `Sample` takes it as a table, each of its rows gets a folded tensor of its own.

    ttnn transfers whole tensors only, and looks up rows of bfloat16 only. So a new request then sends just its
    own row, and a launch joins the rows that it uses.
    """

    def __init__(self, chip: Chip, spec: BufferSpec) -> None:
        super().__init__(chip, spec)
        self._table_rows: list[Tensor] = []
        self._sent: set[int] = set()
        self._newer_on_chip: set[int] = set()

    def joined(self, fold: Fold, choices: Sequence[int]) -> Tensor:
        """The chosen rows, folded. A choice of -1 gives zeros."""
        format = self._row_format(fold)
        if not self._table_rows:
            self._table_rows = [self._chip.allocate(format, "device") for _ in range(self.spec.shape[0])]
        for row in set(choices) - self._sent - {-1}:
            self._chip.upload(self._table_rows[row], format, fold.padded(self.array[row]))
            self._sent.add(row)
        # Each place has its own zeros, since ttnn compiles a join anew for each pattern of repeated operands.
        zeros = [self._chip.constant(format, _zeros, fold.size, place) for place in range(len(choices))]
        parts = [zeros[place] if row < 0 else self._table_rows[row] for place, row in enumerate(choices)]
        return parts[0] if len(parts) == 1 else ttnn.concat(parts, dim=1)

    def replace(self, fold: Fold, choices: Sequence[int], values: Tensor, *, warms_up: bool) -> None:
        """Store folded `values` in the rows that `joined` took."""
        for place, row in enumerate(choices):
            if row < 0 and not warms_up:
                continue
            target = self._chip.temporary(self._row_format(fold)) if row < 0 else self._table_rows[row]
            ttnn.copy(ttnn.slice(values, [0, place, 0, 0], [1, place + 1, fold.lines, fold.line_width]), target)
        self._newer_on_chip |= set(choices) - {-1}

    def write(self, data: Array, start: int) -> None:
        super().write(data, start)
        written = range(start, start + len(data))
        self._sent = {row for row in self._sent if row not in written}
        self._newer_on_chip &= self._sent

    def read(self, start: int, stop: int) -> Array:
        for row in [row for row in self._newer_on_chip if start <= row < stop]:
            width = self.spec.shape[1]
            format = self._row_format(Fold(self._chip, slice(0, 1), width))
            self.array[row] = self._chip.download(self._table_rows[row], format).reshape(-1)[:width]
            self._newer_on_chip.remove(row)
        return super().read(start, stop)

    def free(self) -> None:
        super().free()
        self._table_rows.clear()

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


def _zeros(size: int, _place: int) -> Array:
    return np.zeros(size)
