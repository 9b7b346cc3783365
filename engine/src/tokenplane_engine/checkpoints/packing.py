"""Packs the values of a quantised matrix into their bits, as an engine folder stores them.

A value's bits are split into planes of 4, 2 and 1, lowest first, which lie side by side in a row. In a plane of w
bits, the row is cut into 8 / w equal runs, and the first run has the lowest bits of each byte.
"""

import numpy as np

from tokenplane import Array, QuantFormat


def is_packed(format: QuantFormat, columns: int) -> bool:
    """Whether a matrix is packed. If not, it has one value a byte."""
    return format.bits < 8 and columns % 8 == 0


def pack(values: Array, bits: int) -> Array:
    """Return uint8 [rows, columns * bits / 8], given int8 [rows, columns]."""
    rows, columns = values.shape
    packed = np.zeros((rows, columns * bits // 8), np.uint8)
    for low_bit, width, plane in _planes(packed, bits):
        for index, run in enumerate(np.hsplit(values.view(np.uint8), 8 // width)):
            plane |= (run >> low_bit & (1 << width) - 1) * np.uint8(1 << index * width)
    return packed


def unpack(packed: Array, format: QuantFormat) -> Array:
    """Return the int8 values that `pack` was given."""
    values = np.zeros((len(packed), packed.shape[1] * 8 // format.bits), np.uint8)
    for low_bit, width, plane in _planes(packed, format.bits):
        for index, run in enumerate(np.hsplit(values, 8 // width)):
            run |= (plane >> index * width & (1 << width) - 1) * np.uint8(1 << low_bit)
    if sign_bit := -format.value_range.start:  # Extend the sign.
        values ^= sign_bit
        values -= np.uint8(sign_bit)
    return values.view(np.int8)


def _planes(packed: Array, bits: int) -> list[tuple[int, int, Array]]:
    """Return the lowest bit of each plane, its width, and its columns of `packed`."""
    bytes_per_bit = packed.shape[1] // bits
    planes, low_bit = [], 0
    for width in (4, 2, 1):
        if bits & width:
            planes.append((low_bit, width, packed[:, low_bit * bytes_per_bit : (low_bit + width) * bytes_per_bit]))
            low_bit += width
    return planes
