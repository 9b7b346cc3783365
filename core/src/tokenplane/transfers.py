"""Checks what is written to a buffer, read from it or copied, before a backend sees it."""

import numpy as np

from tokenplane import checks
from tokenplane.buffers import DTYPES, Array, BufferSpec
from tokenplane.errors import InvalidInputError
from tokenplane.quantization import QuantizedArray

_SHORT_LIST = 64


def check_rows(spec: BufferSpec, start: int, stop: int) -> None:
    """Refuse a range that is not within the first axis."""
    if not (checks.is_integer(start) and checks.is_integer(stop) and 0 <= start < stop <= spec.shape[0]):
        raise InvalidInputError(f"rows {start} to {stop} are not a non-empty range within {spec}")
    if spec.quantization is not None and stop - start != spec.shape[0]:
        raise InvalidInputError(f"{spec} is quantised, so it is transferred whole")


def check_copy(spec: BufferSpec, target: BufferSpec, source_start: int, target_start: int, count: int) -> None:
    """Refuse a copy to another kind of row, or past either end."""
    if (spec.dtype, spec.quantization, spec.shape[1:]) != (target.dtype, target.quantization, target.shape[1:]):
        raise InvalidInputError(f"{spec} cannot be copied to {target}: dtype and row shape must match")
    check_rows(spec, source_start, source_start + count)
    check_rows(target, target_start, target_start + count)


def stored_alike(spec: BufferSpec, target: BufferSpec, count: int) -> bool:
    """Whether each chip can copy `count` rows by itself, because it holds the same part of both in the same format."""
    if (spec.own_format, spec.shard_axis) != (target.own_format, target.shard_axis):
        return False
    return spec.shard_axis != 0 or spec.shape[0] == target.shape[0] == count


def prepare(spec: BufferSpec, data: object, start: int) -> Array | QuantizedArray:
    """`data` as the `write` hook takes it for the rows from `start`, or an error."""
    bounds = spec.bounds
    # Each decode step writes short lists of indices, with cold caches, where every NumPy call is dear.
    if type(data) is list and len(data) <= _SHORT_LIST and bounds and type(start) is int and not start:
        for value in data:
            if type(value) is not int or value not in bounds:
                break
        else:
            if spec.shape == (len(data),):
                return np.array(data, DTYPES["int32"])
    if spec.quantization is not None:
        if not isinstance(data, QuantizedArray) or (data.format, data.shape) != (spec.quantization, spec.shape):
            raise InvalidInputError(f"{spec} takes a QuantizedArray of its shape, in {spec.quantization}")
        check_rows(spec, start, start + len(data))
        return data
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise InvalidInputError(f"the data for {spec} is not an array: {error}") from None
    if array.shape[1:] != spec.shape[1:] or not array.ndim or array.dtype.kind in "OSUc":
        raise InvalidInputError(f"data of {array.dtype}{list(array.shape)} does not fit {spec}")
    check_rows(spec, start, start + len(array))
    if spec.dtype == "int32":
        _check_integers(spec, array)
    return np.ascontiguousarray(array, spec.numpy_dtype)


def _check_integers(spec: BufferSpec, array: Array) -> None:
    if array.dtype.kind not in "iu":
        raise InvalidInputError(f"{spec} takes integers, not {array.dtype}")
    bounds = spec.bounds or range(-(2**31), 2**31)
    for value in (int(array.min()), int(array.max())):
        if value not in bounds:
            raise InvalidInputError(f"{value} is outside {bounds.start} to {bounds.stop - 1}, the range of {spec}")
