"""Reads a graph's constants. The large ones stay in their files until they are loaded."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import TensorProto

from tokenplane import DTYPES, Array, InvalidInputError, UnsupportedError
from tokenplane_engine.building.onnx.folder import ExportFolder
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.stamps import stamp

FLOATS: dict[int, np.dtype[Any]] = {
    TensorProto.FLOAT: DTYPES["float32"],
    TensorProto.FLOAT16: DTYPES["float16"],
    TensorProto.BFLOAT16: DTYPES["bfloat16"],
}
ELEMENTS: dict[int, np.dtype[Any]] = FLOATS | {
    TensorProto.DOUBLE: np.dtype(np.float64),
    TensorProto.INT64: np.dtype(np.int64),
    TensorProto.INT32: np.dtype(np.int32),
    TensorProto.BOOL: np.dtype(np.bool_),
    TensorProto.INT8: np.dtype(np.int8),
    TensorProto.UINT8: np.dtype(np.uint8),
}
ELEMENT_OF = {dtype: element for element, dtype in ELEMENTS.items()}
_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
_MAX_RANK = 8


def rounding_error(dtype: np.dtype[Any]) -> float:
    """Return the largest relative error of storing a number in `dtype`."""
    return _ROUNDING.get(dtype.name, 2.0**-24)


@attrs.frozen(kw_only=True, eq=False)
class Constant:
    """A tensor of the graph. Its data is not read until `load` is called."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    location: tuple[Path, int] | None = None
    """The file and the offset of its bytes, if they are stored in exactly this shape and dtype."""

    @classmethod
    def of(cls, data: Array) -> Constant:
        """Wrap an array that is already in memory."""
        return cls(shape=data.shape, dtype=data.dtype, load=lambda: data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "iub"

    def widened(self) -> Array:
        """Load the data, and convert float16 and bfloat16 to float32."""
        return self.load().astype(np.float32) if self.dtype.name in _ROUNDING else self.load()

    def mapped(self, function: Callable[[Array], Array]) -> Constant:
        """Return a float32 constant that applies an elementwise function as it loads."""
        dtype = DTYPES["float32"]
        return Constant(shape=self.shape, dtype=dtype, load=lambda: function(self.load().astype(dtype)))

    def transposed(self) -> Constant:
        """Return the transpose, without loading the data."""
        return Constant(shape=self.shape[::-1], dtype=self.dtype, load=lambda: self.load().T)

    def rows(self, start: int, stop: int) -> Constant:
        """Return a range of rows, without loading the data."""
        return Constant(shape=(stop - start, *self.shape[1:]), dtype=self.dtype, load=lambda: self.load()[start:stop])


def read_constant(name: str, tensor: TensorProto, folder: ExportFolder) -> Constant:
    """Return a tensor as a `Constant`. Its shape is checked against the stored bytes before any is read."""
    if tensor.data_type not in ELEMENTS:
        if tensor.data_type not in TensorProto.DataType.values():
            raise InvalidInputError(f"tensor {name!r} has the unknown type {tensor.data_type}")
        kind = TensorProto.DataType.Name(tensor.data_type)
        raise UnsupportedError(f"tensor {name!r} is {kind}: quantised graphs and other types are not supported")
    shape = tuple(tensor.dims)
    dtype = ELEMENTS[tensor.data_type]
    nonzero_sizes = [size for size in shape if size]
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(nonzero_sizes) >= 1 << 40:
        raise InvalidInputError(f"tensor {name!r} has the impossible shape {list(shape)!s:.100}")
    if tensor.data_location == TensorProto.EXTERNAL and math.prod(shape):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        return _external(name, shape, dtype, entries, folder)
    try:
        if tensor.HasField("raw_data") or not math.prod(shape):
            return Constant.of(np.frombuffer(tensor.raw_data, dtype).reshape(shape))
        listed = np.array(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        stored_dtype = np.uint16 if dtype.itemsize == 2 else dtype  # ONNX lists 16-bit floats as their bit patterns.
        return Constant.of(listed.astype(stored_dtype).view(dtype).reshape(shape))
    except ValueError:
        raise InvalidInputError(f"tensor {name!r} does not hold the data for its shape {list(shape)}") from None


def _external(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], entries: dict[str, str], folder: ExportFolder
) -> Constant:
    """Return a constant whose bytes are in a file, where the tensor's external data `entries` say."""
    path = folder.external(entries.get("location", ""))
    needed = math.prod(shape) * dtype.itemsize
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", needed))
    except ValueError:
        raise InvalidInputError(f"tensor {name!r} has an offset or a length that is not a number") from None
    if length != needed:
        raise InvalidInputError(f"tensor {name!r} has {length:,} bytes, but its shape {list(shape)} needs {needed:,}")
    file_stamp = stamp(path)
    if offset < 0 or offset + needed > file_stamp.size:
        raise InvalidInputError(
            f"tensor {name!r} takes {needed:,} bytes from byte {offset:,} of {path}, "
            f"which has {file_stamp.size:,}: the file is truncated, or belongs to another graph"
        )
    stored = StoredTensor(name=name, path=path, offset=offset, shape=(needed,), code="U8", file_stamp=file_stamp)

    def load() -> Array:
        return stored.load_bytes().view(dtype).reshape(shape)

    return Constant(shape=shape, dtype=dtype, load=load, location=(path, offset))
