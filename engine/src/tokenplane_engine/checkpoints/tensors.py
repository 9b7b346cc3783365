"""A weight that has not been read yet, and its rounded or rearranged forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_CHUNK_ELEMENTS = 1 << 17

Rows: TypeAlias = slice | Array


def row_chunks(shape: tuple[int, ...]) -> list[slice]:
    """Cut a matrix into runs of rows whose float32 temporaries stay in the processor's cache."""
    rows, columns = shape
    step = max(1, _CHUNK_ELEMENTS // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


@attrs.frozen(kw_only=True, eq=False)
class Weight:
    """A tensor's shape and type, and a function that reads it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """If it is quantised, the dtype that it had."""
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

    @property
    def nbytes(self) -> int:
        element_bytes = self.format.bits_per_weight / 8 if self.format else self.dtype.itemsize
        return math.ceil(math.prod(self.shape) * element_bytes)

    @staticmethod
    def of(data: Array) -> Weight:
        return Weight(shape=data.shape, dtype=data.dtype, load=lambda: data)

    def mapped(self, function: Callable[[Any], Any], shape: tuple[int, ...]) -> Weight:
        return attrs.evolve(self, shape=shape, load=lambda: function(self.load()))

    def split(self, indices: Sequence[Any], shape: tuple[int, ...]) -> list[Weight]:
        """Return `data[index]` in `shape`, for each of `indices`. Loading all of them in turn reads the data once."""
        unread: dict[int, Array] = {}

        def load(part: int) -> Array:
            if part not in unread:
                unread.clear()
                whole = self.load()
                unread.update((number, whole[index]) for number, index in enumerate(indices))
            return np.ascontiguousarray(unread.pop(part)).reshape(shape)

        return [Weight(shape=shape, dtype=self.dtype, load=partial(load, part)) for part in range(len(indices))]

    def rows(self, rows: Rows) -> Weight:
        def select(data: Array | QuantizedArray) -> Array | QuantizedArray:
            if isinstance(data, QuantizedArray):
                return attrs.evolve(data, values=data.values[rows], scales=data.scales[rows])
            return data[rows]

        count = len(range(self.shape[0])[rows]) if isinstance(rows, slice) else len(rows)
        return self.mapped(select, (count, *self.shape[1:]))


def take_tensor(tensors: dict[str, Weight], name: str, shape: tuple[int, ...]) -> Weight:
    """Remove a tensor from a checkpoint's `tensors`, and return it. It must be there, and have that shape."""
    if name not in tensors:
        raise InvalidInputError(f"it has no tensor {name}, which config.json calls for")
    if tensors[name].shape != shape:
        raise InvalidInputError(
            f"{name} has shape {list(tensors[name].shape)}, but config.json calls for {list(shape)}"
        )
    return tensors.pop(name)
