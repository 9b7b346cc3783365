"""Unpacks integers that lie side by side in little-endian words, the first in the lowest bits."""

import numpy as np

from tokenplane import Array
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.checkpoints.tensors import row_chunks

WIDTHS = (2, 3, 4, 5, 6, 8)


def word_count(count: int, bits: int) -> int:
    """Return the 32-bit words that `count` fields take."""
    return ceil_div(count * bits, 32)


def unpack_signed(words: Array, bits: int, columns: int, order: Array | None = None) -> Array:
    """Return `columns` fields of each row, less half their range. `order` says which field each column takes."""
    return _unpack(words, bits, columns, order, 2 ** (bits - 1))


def unpack_unsigned(words: Array, bits: int, columns: int) -> Array:
    """Return `columns` fields of each row. They have under 8 bits."""
    return _unpack(words, bits, columns, None, 0)


def _unpack(words: Array, bits: int, columns: int, order: Array | None, middle: int) -> Array:
    values = np.empty((len(words), columns), np.uint8)
    for rows in row_chunks(values.shape):
        fields = _fields(np.ascontiguousarray(words[rows]).view(np.uint8), bits)
        chosen = fields[:, :columns] if order is None else fields.take(order, axis=1)
        np.subtract(chosen, np.uint8(middle), out=values[rows])
    return values.view(np.int8)


def _fields(packed: Array, bits: int) -> Array:
    """Give each field a byte. Eight fields go into a 64-bit word, where three steps move them apart."""
    if bits == 8:
        return packed
    lanes = _eight_fields_each(packed, bits)
    for fields, repeat in ((4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)):
        mask = np.uint64(((1 << fields * bits) - 1) * repeat)
        upper = (lanes >> np.uint64(fields * bits)) & mask
        lanes &= mask
        lanes |= upper << np.uint64(8 * fields)
    return lanes.view(np.uint8)


def _eight_fields_each(packed: Array, bits: int) -> Array:
    """Return each run of `bits` bytes as a 64-bit word."""
    if spare := -packed.shape[1] % bits:
        packed = np.pad(packed, ((0, 0), (0, spare)))
    if bits in (2, 4):
        return packed.view(f"<u{bits}").astype(np.uint64)
    lanes = np.zeros((len(packed), packed.shape[1] // bits, 8), np.uint8)
    for byte in range(bits):
        lanes[..., byte] = packed[:, byte::bits]
    return lanes.view(np.uint64)[..., 0]
