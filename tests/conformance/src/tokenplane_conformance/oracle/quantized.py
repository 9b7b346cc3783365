"""The matrix that a quantised array stands for. It reads only the stored arrays, and uses none of core's decoding."""

from typing import Any, NamedTuple

import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray


class Decoded(NamedTuple):
    """Each array has the matrix's shape and order of columns. The last two, which size tolerances, are float32."""

    weights: Array
    reach: Array
    """The magnitudes that arithmetic on the stored integers may pass through."""
    largest_terms: Array | None
    """With offsets: the largest in magnitude of the weight, its scaled level and its offset."""


def decode(data: QuantizedArray) -> Decoded:
    """`(level - zero) * (scale * scale_factor) + offset * offset_factor`, for each weight."""
    format = data.format
    exact = _exact_dtype(format)
    scales = _of_each_group(format, data.scales, data.scale_factors).astype(exact)
    zeros = np.zeros((), exact) if data.zeros is None else data.zeros.astype(exact)[..., None]
    weights = levels(format, data.values).astype(exact).reshape(len(data), -1, format.group_size)
    reach = np.abs(weights, dtype=np.float32)
    reach += np.abs(zeros) + _unsigned_shift(format)
    reach *= np.abs(scales)
    weights -= zeros
    weights *= scales
    if data.offsets is None:
        return Decoded(_in_place(data, weights), _in_place(data, reach), None)

    offsets = _of_each_group(format, data.offsets, data.offset_factors)
    largest = np.maximum(np.abs(weights, dtype=np.float32), np.abs(offsets, dtype=np.float32))
    weights += offsets
    reach += np.abs(offsets)
    np.maximum(largest, np.abs(weights), out=largest)
    return Decoded(_in_place(data, weights), _in_place(data, reach), _in_place(data, largest))


def levels(format: QuantFormat, values: Array) -> Array:
    """The numbers that stored values stand for."""
    if format.float8:
        return _float8_levels().take(values.view(np.uint8))
    if format.codebook:
        return np.array(format.codebook, np.int8).take(values)
    return values


def _float8_levels() -> Array:
    """By byte. e4m3fn has a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. Exponent 0 is subnormal."""
    byte = np.arange(256)
    sign, exponent, mantissa = byte >> 7, byte >> 3 & 15, byte & 7
    size = np.where(exponent == 0, mantissa / 8 * 2.0**-6, (1 + mantissa / 8) * 2.0 ** (exponent - 7))
    return np.where(sign, -size, size)


def _exact_dtype(format: QuantFormat) -> Any:
    """float32 takes half the memory, and holds the product of a float16 scale and a level exactly."""
    is_one_product = not (format.offsets or format.supergroup_size)
    return np.float32 if format.scale_dtype == "float16" and is_one_product else np.float64


def _of_each_group(format: QuantFormat, stored: Array, factors: Array | None) -> Array:
    """[rows, groups, 1]: a block's scale or offset, times each of its groups' factors."""
    wide = stored.astype(np.float64)[..., None]
    if factors is not None:
        wide = wide * factors.reshape(*stored.shape, format.block_size // format.group_size)
    return wide.reshape(len(stored), -1, 1)


def _unsigned_shift(format: QuantFormat) -> int:
    """What a backend may add to each level, to move it between a signed and an unsigned integer."""
    if format.float8:
        return 0
    return 128 if format.codebook else 1 << (format.bits - 1)


def _in_place(data: QuantizedArray, stored: Array) -> Array:
    """Move each stored column to the column of the matrix that it stands for."""
    if data.order is None:
        return stored.reshape(data.shape)
    runs = stored.reshape(len(data.order), -1, data.shape[1])
    placed = np.empty_like(runs)
    for target, run, order in zip(placed, runs, data.order, strict=True):
        target[:, order] = run
    return placed.reshape(data.shape)
