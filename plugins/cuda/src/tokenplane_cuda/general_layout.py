"""How a matrix in any quantised format lies in memory. `kernels/general_weights.cuh` reads the same.

A piece is 32 columns of a row, and its values take one 32-bit word for each of their bits. So that each load is aligned
to its size, those words are in two planes: the first has 2 or 4, and the second has the rest. A value of under 8 bits
has its low bits in the first plane, and its high bits in the second. Of 8-bit values, each plane has 16.
"""

from typing import Any, NamedTuple

import attrs
import numpy as np

import tokenplane as tp

PIECE_COLUMNS = 32
_SECTION_ALIGNMENT = 32
_LARGEST_FLOAT8 = 448
_FLOAT16_EXPONENT = 15  # A row is scaled to stay under 2 to this power.
_LONGEST_SHIFT = 126  # Two to this power, and its inverse, are normal in float32.


class Sections(NamedTuple):
    """A number for each of the arrays that are stored, in their order."""

    first_plane: int
    second_plane: int
    blocks: int
    """For each block: its scale, and its offset."""
    groups: int
    """For each group: its zero point or its factors. One of 8 bits has 128 added, and two of 4 share a byte."""
    exponents: int
    """For each row: the power of two by which a product in float16 divides it, with 127 added."""
    orders: int


@attrs.frozen
class GeneralQuantized:
    """The arrays of `Sections`, one after another. A row of values is padded to a whole number of pieces."""

    shape: tuple[int, ...]
    format: tp.QuantFormat

    @property
    def pieces(self) -> int:
        """In a row."""
        return (self.shape[1] + PIECE_COLUMNS - 1) // PIECE_COLUMNS

    @property
    def row_bytes(self) -> int:
        """Of the values."""
        return 4 * self.format.bits * self.pieces

    @property
    def pitches(self) -> Sections:
        """The bytes in one row of each array."""
        format, columns = self.format, self.shape[1]
        first, second = (4 * words * self.pieces for words in self._plane_words)
        terms = 2 if format.offsets else 1
        block_bytes = terms * self._scale_dtype.itemsize
        group_bytes = terms * format.factor_bits // 8 if format.supergroup_size else int(format.zero_points)
        blocks, groups = columns // format.block_size, columns // format.group_size
        return Sections(first, second, blocks * block_bytes, groups * group_bytes, exponents=1, orders=4 * columns)

    @property
    def sizes(self) -> Sections:
        *of_rows, of_order = self.pitches
        return Sections._make([*(self.shape[0] * pitch for pitch in of_rows), self.format.column_orders * of_order])

    @property
    def offsets(self) -> Sections:
        starts = [0]
        for size in self.sizes[:-1]:
            starts.append(starts[-1] + size + -size % _SECTION_ALIGNMENT)
        return Sections._make(starts)

    @property
    def nbytes(self) -> int:
        return self.offsets.orders + self.sizes.orders

    def extent(self, start: int, stop: int) -> tuple[int, int]:
        """It is transferred whole."""
        return 0, self.nbytes

    def pack(self, data: tp.Array | tp.QuantizedArray) -> tp.Array:
        assert isinstance(data, tp.QuantizedArray)
        blocks = data.scales if data.offsets is None else np.stack([data.scales, data.offsets], axis=-1)
        arrays = (*self._pack_values(data.values), blocks, _pack_groups(data), _row_exponents(data), data.order)
        stored = np.zeros(self.nbytes, np.uint8)
        for section, array in zip(self._sections(stored), arrays, strict=True):
            if array is not None:
                section[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return stored

    def unpack(self, stored: tp.Array) -> tp.QuantizedArray:
        format, (rows, columns) = self.format, self.shape
        first_plane, second_plane, blocks, groups, _, orders = self._sections(stored)
        blocks = blocks.view(self._scale_dtype).reshape(rows, columns // format.block_size, -1)
        arrays = {"values": self._unpack_values(first_plane, second_plane), "scales": blocks[..., 0]}
        if format.offsets:
            arrays["offsets"] = blocks[..., 1]
        if format.column_orders:
            arrays["order"] = orders.view(np.int32).reshape(-1, columns)
        arrays |= _unpack_groups(groups.reshape(rows, columns // format.group_size, -1), format)
        return tp.QuantizedArray(format=format, **{name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @property
    def _scale_dtype(self) -> np.dtype[Any]:
        return tp.DTYPES[self.format.scale_dtype]

    @property
    def _plane_words(self) -> tuple[int, int]:
        first = 2 if self.format.bits < 4 else 4
        return first, self.format.bits - first

    @property
    def _bias(self) -> np.uint8:
        """What makes a value unsigned. The byte of a float8 is kept as it is."""
        return np.uint8(0 if self.format.float8 else -self.format.value_range.start)

    def _sections(self, stored: tp.Array) -> list[tp.Array]:
        return [stored[start : start + size] for start, size in zip(self.offsets, self.sizes, strict=True)]

    def _pack_values(self, values: tp.Array) -> tuple[tp.Array, tp.Array | None]:
        unsigned = np.zeros((self.shape[0], self.pieces * PIECE_COLUMNS), np.uint8)
        np.add(values.view(np.uint8), self._bias, out=unsigned[:, : self.shape[1]])
        fours = unsigned.view(np.uint32).reshape(-1, 8)  # A word has four columns.
        if self.format.bits == 8:
            return fours[:, :4], fours[:, 4:]
        low_bits, high_bits = self._plane_words
        return _pack_plane(fours, 0, low_bits), _pack_plane(fours, low_bits, high_bits) if high_bits else None

    def _unpack_values(self, first_plane: tp.Array, second_plane: tp.Array) -> tp.Array:
        if self.format.bits == 8:
            unsigned = np.concatenate([first_plane.reshape(-1, 16), second_plane.reshape(-1, 16)], axis=1)
        else:
            low_bits, high_bits = self._plane_words
            unsigned = _unpack_plane(first_plane, low_bits)
            if high_bits:
                unsigned |= _unpack_plane(second_plane, high_bits) << low_bits
        values: tp.Array = unsigned.reshape(self.shape[0], -1)[:, : self.shape[1]] - self._bias
        return values.view(np.int8)


def _byte_mask(width: int) -> np.uint32:
    """The low `width` bits of each byte of a word."""
    return np.uint32(0x01010101 * ((1 << width) - 1))


def _pack_plane(fours: tp.Array, lowest_bit: int, width: int) -> tp.Array:
    """Take `width` bits of each byte, and lay neighbouring words over each other until the bytes are full."""
    layers = fours.reshape(-1, 8 // width)
    plane = np.zeros(len(layers), np.uint32)
    for index, layer in enumerate(layers.T):
        plane |= (layer >> lowest_bit & _byte_mask(width)) << index * width
    return plane


def _unpack_plane(plane: tp.Array, width: int) -> tp.Array:
    """The bits that a plane holds, in a byte for each value."""
    layers = [plane.view(np.uint32) >> shift & _byte_mask(width) for shift in range(0, 8, width)]
    return np.stack(layers, axis=1).view(np.uint8).reshape(-1)


def _group_terms(format: tp.QuantFormat) -> list[str]:
    """The fields of `QuantizedArray` that have an integer for each group."""
    if format.supergroup_size:
        return ["scale_factors", "offset_factors"] if format.offsets else ["scale_factors"]
    return ["zeros"] if format.zero_points else []


def _pack_groups(data: tp.QuantizedArray) -> tp.Array | None:
    terms: list[tp.Array] = [getattr(data, name).view(np.uint8) for name in _group_terms(data.format)]
    if data.format.factor_bits == 4:
        return np.asarray(terms[0] | terms[1] << 4)
    return np.stack(terms, axis=-1) + np.uint8(128) if terms else None


def _unpack_groups(stored: tp.Array, format: tp.QuantFormat) -> dict[str, tp.Array]:
    terms = np.concatenate([stored & 15, stored >> 4], axis=-1) if format.factor_bits == 4 else stored - np.uint8(128)
    return {name: terms[..., index].view(np.int8) for index, name in enumerate(_group_terms(format))}


def _row_exponents(data: tp.QuantizedArray) -> tp.Array:
    """Each brings the largest weight that its row's groups could have to just under float16's largest."""
    format = data.format
    largest_level = _LARGEST_FLOAT8 if format.float8 else max(1, *map(abs, format.codebook or format.value_range))
    with np.errstate(over="ignore", invalid="ignore"):
        steps = largest_level if data.zeros is None else largest_level + np.abs(data.zeros, dtype=np.float32)
        bounds = np.abs(data.group_scales()) * steps
        if (offsets := data.group_offsets()) is not None:
            bounds += np.abs(offsets)
        _, exponents = np.frexp(np.fmin(bounds.max(axis=1), np.finfo(np.float32).max))
    shifts: tp.Array = np.clip(exponents - _FLOAT16_EXPONENT, -_LONGEST_SHIFT, _LONGEST_SHIFT)
    return (shifts + 127).astype(np.uint8)
