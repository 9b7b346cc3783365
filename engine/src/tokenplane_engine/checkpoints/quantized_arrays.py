"""Takes rows or columns of quantised matrices, and stacks them, with no change to any weight.

The format of a result is known before any data is read. Where no format can hold a result, that is None.
"""

import math
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray

_SMALLEST_GROUP = 16
"""Backends store the formats whose group size is a multiple of this."""


def format_of_rows(format: QuantFormat, count: int, rows: Array) -> QuantFormat | None:
    """Return the format of some `rows` of a matrix that has `count`."""
    if format.column_orders <= 1:
        return format
    orders = _orders_of_rows(format, count, rows)
    return None if orders is None else attrs.evolve(format, column_orders=len(orders))


def take_rows(data: QuantizedArray, rows: slice | Array) -> QuantizedArray:
    """Return some rows, for which `format_of_rows` has a format."""
    arrays = {name: array[rows] for name, array in data.arrays.items() if name != "order"}
    if data.order is None:
        return QuantizedArray(format=data.format, **arrays)
    order = data.order[_orders_of_rows(data.format, len(data), np.arange(len(data))[rows])]
    return QuantizedArray(format=attrs.evolve(data.format, column_orders=len(order)), order=order, **arrays)


def _orders_of_rows(format: QuantFormat, count: int, rows: Array) -> Array | None:
    """Return which column order each run of `rows` has, or None if the runs differ in length."""
    of_each = rows // (count // format.column_orders)
    starts = np.flatnonzero(np.diff(of_each, prepend=-1))
    lengths = np.diff(starts, append=len(rows))
    return np.asarray(of_each[starts]) if (lengths == lengths[0]).all() else None


def format_of_columns(format: QuantFormat, columns: Array) -> QuantFormat | None:
    """Return the format of some `columns` of a matrix. A group or supergroup that they cut becomes smaller ones."""
    if format.column_orders:
        return None
    starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    block_size = math.gcd(format.block_size, len(columns), *starts.tolist(), *columns[starts].tolist())
    if block_size == format.block_size:
        return format
    group_size = math.gcd(format.group_size, block_size)
    if group_size % _SMALLEST_GROUP:
        return None
    return attrs.evolve(format, group_size=group_size, supergroup_size=format.supergroup_size and block_size)


def take_columns(data: QuantizedArray, columns: Array) -> QuantizedArray:
    """Return some columns, for which `format_of_columns` has a format."""
    format = format_of_columns(data.format, columns)
    assert format is not None
    arrays = {}
    for name, (shape, _) in format.layout((len(data), len(columns))).items():
        array = getattr(data, name)
        old_span, new_span = data.shape[1] // array.shape[1], len(columns) // shape[1]  # The weights for each entry.
        arrays[name] = array.take(columns[::new_span] // old_span, axis=1)
    return QuantizedArray(format=format, **arrays)


def format_of_stack(formats: Sequence[QuantFormat | None]) -> QuantFormat | None:
    """Return the format of matrices of one shape, one below the other. If any is reordered, each keeps its order."""
    if not all(format and format.column_orders <= 1 for format in formats):
        return None
    unordered = {attrs.evolve(format, column_orders=0) for format in formats if format}
    if len(unordered) > 1:
        return None
    is_reordered = any(format and format.column_orders for format in formats)
    return attrs.evolve(unordered.pop(), column_orders=len(formats) if is_reordered else 0)


def stack(parts: Iterable[QuantizedArray], format: QuantFormat, shape: tuple[int, ...]) -> QuantizedArray:
    """Put `parts` below each other, given `format_of_stack` and the whole's shape. They are read one at a time."""
    arrays = {name: np.empty(*layout) for name, layout in format.layout(shape).items()}
    if format.column_orders:
        arrays["order"][:] = np.arange(shape[1])
    for index, part in enumerate(parts):
        for name, array in part.arrays.items():
            arrays[name][index * len(array) : (index + 1) * len(array)] = array
    return QuantizedArray(format=format, **arrays)
