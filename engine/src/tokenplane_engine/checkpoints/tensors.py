"""A weight that has not been read yet, and its rounded or rearranged forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray
from tokenplane_engine.checkpoints.file_array import FileArray
from tokenplane_engine.checkpoints.quantized_arrays import format_of_columns, format_of_rows, take_columns, take_rows

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_CHUNK_ELEMENTS = 1 << 17
_RUN_ELEMENTS = 1 << 20

Rows: TypeAlias = slice | Array


def row_chunks(shape: tuple[int, ...], elements: int = _CHUNK_ELEMENTS) -> list[slice]:
    """Cut a matrix into runs of rows whose float32 temporaries stay in the processor's cache."""
    rows, columns = shape
    step = max(1, elements // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


@attrs.frozen(kw_only=True, eq=False)
class Weight:
    """A tensor's shape and type, and a function that reads it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """float32 if it is quantised, since that holds any such weight."""
    load: Callable[[], Any]
    """Gives a `QuantizedArray` if there is a `format`, and else an array."""
    format: QuantFormat | None = None
    is_matrix: bool = attrs.field(default=attrs.Factory(lambda self: len(self.shape) == 2, takes_self=True))
    """A projection or an embedding, and not a constant."""
    keep_float32: bool = False
    """Whether a constant stays float32 on a device whose activations are narrower."""
    quantize: bool = True
    """Whether the `quantization` option applies to a matrix."""
    is_table: bool = False
    """Whether it is an embedding other than the tokens' own, such as one of positions."""
    shard_axis: int | None = None
    """The axis along which the chips of a device should share a matrix."""
    is_tolerant: bool = False
    """Whether a quantised matrix may be rounded again to under 8 bits, on a device that lacks its format."""

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.shape) if self.format else math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def of(data: Array) -> Weight:
        return Weight(shape=data.shape, dtype=data.dtype, load=lambda: data)

    @staticmethod
    def quantized(format: QuantFormat, shape: tuple[int, ...], load: Callable[[], QuantizedArray]) -> Weight:
        return Weight(shape=shape, dtype=np.dtype(np.float32), format=format, load=load)

    def row_runs(self) -> Iterator[Array]:
        """Yield all the rows of a matrix, as floats, in runs. Each run is valid until the next is asked for.

        A matrix that lies in a file is read into memory that stays in the processor's cache.
        """
        load = self.widened().load
        if not isinstance(load, FileArray):
            yield load()
            return
        runs = [load.rows(rows) for rows in row_chunks(self.shape, _RUN_ELEMENTS)]
        room = np.empty(runs[0].nbytes, np.uint8)
        for run in runs:
            yield run.read(room)

    def widened(self) -> Weight:
        """Return the same weights as floats."""
        if self.format is None:
            return self
        return attrs.evolve(self, format=None, dtype=np.dtype(np.float32), load=lambda: self.load().dequantize())

    def mapped(self, function: Callable[[Array], Array], shape: tuple[int, ...]) -> Weight:
        """Apply `function` as it loads. A quantised matrix is widened first."""
        floats = self.widened()
        return attrs.evolve(floats, shape=shape, load=lambda: function(floats.load()))

    def split(self, indices: Sequence[Any], shape: tuple[int, ...]) -> list[Weight]:
        """Return `data[index]` in `shape`, for each of `indices`. Loading all of them in turn reads the data once.

        For a quantised matrix, each index is a pair: the rows and the columns.
        """
        unread: dict[int, Any] = {}

        def load_whole(part: int) -> Any:
            if part not in unread:
                unread.clear()
                unread.update(dict.fromkeys(range(len(indices)), self.load()))
            return unread.pop(part)

        def take(part: int, index: Any) -> Weight:
            whole = Weight(shape=self.shape, dtype=self.dtype, format=self.format, load=partial(load_whole, part))
            if self.format:
                return whole.rows(index[0]).columns(index[1])
            return Weight(
                shape=shape, dtype=self.dtype, load=lambda: np.ascontiguousarray(whole.load()[index]).reshape(shape)
            )

        return [take(part, index) for part, index in enumerate(indices)]

    def rows(self, rows: Rows) -> Weight:
        """Take some rows. A quantised matrix stays so, if a format can hold the result."""
        count = len(range(self.shape[0])[rows]) if isinstance(rows, slice) else len(rows)
        shape = (count, *self.shape[1:])
        if self.format and (format := format_of_rows(self.format, self.shape[0], np.arange(self.shape[0])[rows])):
            return attrs.evolve(self, shape=shape, format=format, load=lambda: take_rows(self.load(), rows))
        return self.mapped(lambda data: data[rows], shape)

    def columns(self, columns: Rows) -> Weight:
        """Take some columns of a matrix. A quantised one stays so, if a format can hold the result."""
        indices = np.arange(self.shape[1])[columns]
        if np.array_equal(indices, np.arange(self.shape[1])):
            return self
        shape = (self.shape[0], len(indices))
        if self.format and (format := format_of_columns(self.format, indices)):
            return attrs.evolve(self, shape=shape, format=format, load=lambda: take_columns(self.load(), indices))
        return self.mapped(lambda data: data[:, columns], shape)


def take_tensor(tensors: dict[str, Weight], name: str, shape: tuple[int, ...]) -> Weight:
    """Remove a tensor from a checkpoint's `tensors`, and return it. It must be there, and have that shape."""
    if name not in tensors:
        raise InvalidInputError(f"it has no tensor {name}, which config.json calls for")
    if tensors[name].shape != shape:
        raise InvalidInputError(
            f"{name} has shape {list(tensors[name].shape)}, but config.json calls for {list(shape)}"
        )
    return tensors.pop(name)
