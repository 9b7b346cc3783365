"""A graph's constants. The large ones stay in their files until they are loaded."""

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


def rounding(dtype: np.dtype[Any]) -> float:
    """The most by which storing a number in `dtype` changes it, as a share of it."""
    return _ROUNDING.get(dtype.name, 2.0**-24)


@attrs.frozen(kw_only=True, eq=False)
class Constant:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    place: tuple[Path, int] | None = None
    """The file and the offset at which it lies just so."""

    @classmethod
    def of(cls, data: Array) -> Constant:
        return cls(shape=data.shape, dtype=data.dtype, load=lambda: data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "iub"

    def widened(self) -> Array:
        """Its data, with halves as float32."""
        return self.load().astype(np.float32) if self.dtype.name in _ROUNDING else self.load()

    def mapped(self, function: Callable[[Array], Array]) -> Constant:
        """An elementwise function of it, in float32."""
        dtype = DTYPES["float32"]
        return Constant(shape=self.shape, dtype=dtype, load=lambda: function(self.load().astype(dtype)))

    def transposed(self) -> Constant:
        return Constant(shape=self.shape[::-1], dtype=self.dtype, load=lambda: self.load().T)

    def rows(self, start: int, stop: int) -> Constant:
        return Constant(shape=(stop - start, *self.shape[1:]), dtype=self.dtype, load=lambda: self.load()[start:stop])


def read_constant(name: str, tensor: TensorProto, folder: ExportFolder) -> Constant:
    """Its size is checked against the bytes that are there, before any is read."""
    if tensor.data_type not in ELEMENTS:
        if tensor.data_type not in TensorProto.DataType.values():
            raise InvalidInputError(f"tensor {name!r} has the unknown type {tensor.data_type}")
        kind = TensorProto.DataType.Name(tensor.data_type)
        raise UnsupportedError(f"tensor {name!r} is {kind}: quantised graphs and other types are not supported")
    shape, dtype = tuple(tensor.dims), ELEMENTS[tensor.data_type]
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 40:
        raise InvalidInputError(f"tensor {name!r} has the impossible shape {list(shape)!s:.100}")
    if tensor.data_location == TensorProto.EXTERNAL and math.prod(shape):
        return _external(name, shape, dtype, {entry.key: entry.value for entry in tensor.external_data}, folder)
    try:
        if tensor.HasField("raw_data") or not math.prod(shape):
            return Constant.of(np.frombuffer(tensor.raw_data, dtype).reshape(shape))
        listed = np.array(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        return Constant.of(listed.astype(np.uint16 if dtype.itemsize == 2 else dtype).view(dtype).reshape(shape))
    except ValueError:
        raise InvalidInputError(f"tensor {name!r} does not hold the data for its shape {list(shape)}") from None


def _external(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], entries: dict[str, str], folder: ExportFolder
) -> Constant:
    path, needed = folder.external(entries.get("location", "")), math.prod(shape) * dtype.itemsize
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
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

    return Constant(shape=shape, dtype=dtype, load=load, place=(path, offset))
