"""The bytes of the kernels' parameters. Each function is named after its type in `kernels/`."""

import struct

import numpy as np

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.general_layout import GeneralQuantized
from tokenplane_cuda.known_values import ACTIVATIONS
from tokenplane_cuda.layouts import Quantized, ceil_div

HALF_TYPES = {"bfloat16": "Bfloat16", "float16": "Float16"}
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2, "int8": 3}
LONGEST_AXIS = 2**28
"""The kernels count rows, and a row's bytes, in 32 bits. Their loops also step past the end, which must fit too."""
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def ints(*values: int) -> bytes:
    try:
        return struct.pack(f"{len(values)}i", *values)
    except struct.error:
        raise tp.UnsupportedError(f"the kernels count in 32 bits, which do not hold all of {values}") from None


def real(value: float) -> bytes:
    return struct.pack("f", min(value, _LARGEST_FLOAT))


def pointer(to: tp.Buffer | int | None) -> bytes:
    return struct.pack("Q", to.handle.address if isinstance(to, tp.Buffer) else to or 0)


def record(*fields: bytes) -> bytes:
    """A struct whose pointers come first, so that its only padding is at its end."""
    packed = b"".join(fields)
    return packed + bytes(-len(packed) % 8)


def activation_code(function: str | None) -> bytes:
    """A `Function`. None is the identity."""
    return ints((None, *ACTIVATIONS).index(function))


def require_within_limits(buffer: tp.Buffer) -> None:
    if max(buffer.shape) > LONGEST_AXIS:
        raise tp.UnsupportedError(f"the kernels take up to {LONGEST_AXIS:,} rows or columns, and {buffer} has more")


def matrix(buffer: tp.Buffer | None, first_row: int = 0) -> bytes:
    if buffer is None:
        return bytes(16)
    require_within_limits(buffer)
    layout = buffer.handle.layout
    return matrix_at(buffer.handle.address + first_row * layout.row_bytes, layout.pitch, buffer.dtype)


def matrix_at(address: int, pitch: int, dtype: str) -> bytes:
    return pointer(address) + ints(pitch, DTYPE_CODES[dtype])


def rows(count: int, live: tp.Buffer | int | None) -> bytes:
    return record(pointer(live), ints(count))


def weights(buffer: tp.Buffer) -> bytes:
    layout = buffer.handle.layout
    if isinstance(layout, GeneralQuantized):
        return _general_weights(buffer.handle.address, layout)
    if not isinstance(layout, Quantized):
        return pointer(buffer) + pointer(None) + ints(layout.row_bytes, 0, 0, buffer.shape[0])
    scales, group_shift = buffer.handle.address + layout.scales_offset, layout.format.group_size.bit_length() - 1
    return pointer(buffer) + pointer(scales) + ints(layout.row_bytes, layout.groups, group_shift, buffer.shape[0])


def _general_weights(address: int, layout: GeneralQuantized) -> bytes:
    (count, columns), starts, pitches = layout.shape, layout.offsets, layout.pitches
    return record(
        pointer(address + starts.first_plane) + pointer(address + starts.second_plane),
        section(address + starts.blocks, pitches.blocks) + section(address + starts.groups, pitches.groups),
        pointer(address + starts.exponents),
        divisor(layout.format.block_size) + divisor(layout.format.group_size),
        ints(columns, count),
    )


def section(address: int, row_bytes: int) -> bytes:
    return struct.pack("2Q", address, row_bytes)


def divisor(size: int) -> bytes:
    """The inverse of a size of 2 or more, rounded up to 32 significant bits. That is exact for numbers under 2^31."""
    shift = (size - 1).bit_length() - 1
    return struct.pack("2I", ceil_div(1 << 32 + shift, size), shift)


def pages(kernel: kernels.PagedKernel | None) -> bytes:
    if kernel is None:
        return bytes(64)
    batch, (_, kv_heads, block_size, _) = kernel.batch, kernel.key_cache.shape
    caches = matrix(kernel.key_cache) + matrix(kernel.value_cache)
    return caches + pointer(batch.starts) + pointer(batch.table) + ints(*batch.table.shape, kv_heads, block_size)
