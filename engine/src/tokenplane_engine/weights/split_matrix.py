"""Stores a matrix that is larger than the device's largest buffer in several buffers.

No kernel slices or joins rows, so a `Linear` over a slice of the identity matrix does both, and exactly:

    split by columns    x @ W.T      = sum of (x @ pick.T) @ part.T
    split by rows       x @ W.T      = sum of (x @ part.T) @ place.T
    an embedding        table[ids]   = sum of part[ids] @ place.T

A matrix is split along its shorter axis, which keeps `pick` and `place` small. An embedding is always split by
columns, so that each part takes the same ids and can also serve a tied LM head. Any other quantised matrix is split
by rows if it is reordered, or has one scale for each row.
"""

import math
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from tokenplane import Array, Buffer, BufferSpec, Device, Purpose, QuantizedArray
from tokenplane_engine.arithmetic import ceil_div, round_down, round_up
from tokenplane_engine.checkpoints.quantized_arrays import take_columns, take_rows
from tokenplane_engine.device_limits import fits, largest_count, past_the_limit

_ROWS = 0
_COLUMNS = 1
_TILE = 32
"""Parts are a multiple of this where they can be, since accelerators work in tiles."""


class Part(NamedTuple):
    """Some columns, or some rows, of a matrix."""

    span: range
    weight: Buffer
    pick: Buffer | None
    """Takes the part's columns out of an input. None if the part has every column, or no `Linear` reads it."""
    place: Buffer | None
    """Puts the part's results into their columns of an output. None if they fill it."""


@attrs.frozen(kw_only=True, eq=False)
class SplitMatrix:
    """A matrix in parts. `spec` describes the whole, which is never allocated."""

    spec: BufferSpec
    axis: int
    parts: tuple[Part, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape


Matrix: TypeAlias = Buffer | SplitMatrix


class MatrixAllocator:
    """Allocates matrices, each in one buffer if it fits. Split ones of one size share their `pick` and `place`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._selectors: dict[BufferSpec, Buffer] = {}

    def allocate(self, spec: BufferSpec, *, is_embedding: bool) -> Matrix:
        """Allocate a matrix in one buffer, or in parts if it is larger than the device's largest buffer."""
        if fits(self._device, spec):
            return self._device.allocate(spec)
        spec = attrs.evolve(spec, shard_axis=None)  # Every chip keeps all the parts.
        rows, columns = spec.shape
        format = spec.quantization
        has_whole_rows = format is not None and (format.column_orders > 0 or format.block_size == columns)
        axis = _COLUMNS if is_embedding or (columns <= rows and not has_whole_rows) else _ROWS
        length = spec.shape[axis]
        part_size = _part_size(self._device, spec, axis)
        needs_pick = axis == _COLUMNS and spec.purpose is Purpose.WEIGHT
        needs_place = axis == _ROWS or is_embedding
        dtype = _selector_dtype(self._device, spec)
        parts = []
        for start in range(0, length, part_size):
            span = range(start, min(start + part_size, length))
            weight = self._device.allocate(_part_spec(spec, axis, span))
            pick = self._selector("pick", span, length, dtype) if needs_pick else None
            place = self._selector("place", span, length, dtype) if needs_place else None
            parts.append(Part(span, weight, pick, place))
        return SplitMatrix(spec=spec, axis=axis, parts=tuple(parts))

    def _selector(self, role: str, span: range, length: int, dtype: str) -> Buffer:
        """Return the `pick` or `place` matrix of a span, and upload it on first use."""
        shape = (len(span), length) if role == "pick" else (length, len(span))
        spec = BufferSpec(shape=shape, dtype=dtype, purpose=Purpose.WEIGHT, name=f"{role}[{span.start}:{span.stop}]")
        if spec not in self._selectors:
            identity_rows = np.eye(len(span), length, span.start, np.float32)
            self._selectors[spec] = self._device.allocate(spec)
            self._device.write(self._selectors[spec], identity_rows if role == "pick" else identity_rows.T)
        return self._selectors[spec]


def allocate_like(device: Device, matrix: Matrix, name: str) -> Matrix:
    """Allocate another matrix of the same format and parts."""
    spec = attrs.evolve(matrix.spec, name=name)
    if isinstance(matrix, Buffer):
        return device.allocate(spec)
    parts = [part._replace(weight=device.allocate(_part_spec(spec, matrix.axis, part.span))) for part in matrix.parts]
    return attrs.evolve(matrix, spec=spec, parts=tuple(parts))


def write_matrix(device: Device, matrix: Matrix, data: Array | QuantizedArray) -> None:
    """Store the whole of a matrix. `data` is in its format."""
    if isinstance(matrix, Buffer):
        device.write(matrix, data)
        return
    for part in matrix.parts:
        device.write(part.weight, _cut(data, matrix.axis, part.span))


def copy_matrix(device: Device, source: Matrix, target: Matrix) -> None:
    """Copy a matrix to one that `allocate_like` made."""
    for source_buffer, target_buffer in zip(_buffers(source), _buffers(target), strict=True):
        device.copy(source_buffer, target_buffer)


def _buffers(matrix: Matrix) -> list[Buffer]:
    return [matrix] if isinstance(matrix, Buffer) else [part.weight for part in matrix.parts]


def _selector_dtype(device: Device, spec: BufferSpec) -> str:
    """Any dtype holds zeros and ones, so a quantised matrix, which has none of its own, takes float16 if it can."""
    return "float16" if spec.quantization and "float16" in device.capabilities.weight_dtypes else spec.dtype


def _part_size(device: Device, spec: BufferSpec, axis: int) -> int:
    """Return the columns or rows in each part but the last. Parts are as few, and then as even, as they can be."""
    length = spec.shape[axis]
    group = spec.quantization.block_size if spec.quantization and axis == _COLUMNS else 1

    def part_fits(groups: int) -> bool:
        selector = BufferSpec(
            shape=(groups * group, length), dtype=_selector_dtype(device, spec), purpose=Purpose.WEIGHT
        )
        return fits(device, selector) and fits(device, _part_spec(spec, axis, range(groups * group)))

    largest = group * largest_count(part_fits, length // group)
    if not largest:
        remedy = "use a smaller model, or this one unquantised" if group > 1 else "use a smaller model"
        raise past_the_limit(device, f"even the narrowest part of {spec}", remedy)
    tiled_group = math.lcm(group, _TILE)
    multiple = tiled_group if largest >= tiled_group else group
    part_count = ceil_div(length, round_down(largest, multiple))
    return round_up(ceil_div(length, part_count), multiple)


def _part_spec(spec: BufferSpec, axis: int, span: range) -> BufferSpec:
    rows, columns = spec.shape
    if axis == _ROWS:
        return attrs.evolve(spec, shape=(len(span), columns), name=f"{spec.name}[{span.start}:{span.stop}]")
    return attrs.evolve(spec, shape=(rows, len(span)), name=f"{spec.name}[:, {span.start}:{span.stop}]")


def _cut(data: Array | QuantizedArray, axis: int, span: range) -> Array | QuantizedArray:
    """Return the rows or columns in `span`."""
    part = slice(span.start, span.stop)
    if isinstance(data, QuantizedArray):
        return take_rows(data, part) if axis == _ROWS else take_columns(data, np.array(span))
    return data[part] if axis == _ROWS else np.ascontiguousarray(data[:, part])
