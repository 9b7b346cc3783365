"""Chooses the form of quantised weights on a backend that lacks their format. A wider one holds them exactly."""

import numpy as np

from tokenplane import Capabilities, InvalidInputError, QuantFormat, QuantizedArray


def format_on_device(format: QuantFormat, capabilities: Capabilities) -> QuantFormat | None:
    """Return `format` if the device stores it, or else its narrowest format that holds the same weights, or None."""
    if capabilities.stores(format):
        return format
    bytes_in_the_same_groups = [
        QuantFormat(bits=8, group_size=format.group_size, scale_dtype=dtype, zero_points=format.zero_points)
        for dtype in ("float16", "float32")
    ]
    candidates = [*capabilities.weight_formats, *filter(capabilities.stores, bytes_in_the_same_groups)]
    wide_enough = [candidate for candidate in candidates if _holds(candidate, format)]
    return min(wide_enough, key=lambda candidate: candidate.bits_per_weight, default=None)


def nearest_own_format(format: QuantFormat, capabilities: Capabilities, *, is_tolerant: bool) -> str | None:
    """Return the device's narrowest own format with at least the bits of a value of `format`, or None.

    Only a tolerant matrix goes under 8 bits. Rounding them all to 4 bits again would triple a 4-bit model's error.
    """
    bits, fewest = capabilities.own_formats, format.bits if is_tolerant else 8
    wide_enough = [name for name in bits if bits[name] >= fewest]
    return min(wide_enough, key=bits.__getitem__, default=None)


def _holds(wide: QuantFormat, format: QuantFormat) -> bool:
    if wide.feature not in ("int4", "int8") or format.group_size % wide.group_size:
        return False
    if format.offsets or format.float8 or format.column_orders:
        return False
    # A 16-bit scale times a factor needs float32.
    if wide.scale_dtype != "float32" and (format.scale_dtype != wide.scale_dtype or format.supergroup_size):
        return False
    if format.zero_points and not wide.zero_points:  # They are subtracted from the values, which takes more bits.
        return wide.bits == 8 and format.bits < 8
    return wide.bits >= (8 if format.codebook else format.bits)


def widen(data: QuantizedArray, wide: QuantFormat) -> QuantizedArray:
    """Return the same weights in the format that `format_on_device` chose."""
    if wide == data.format:
        return data
    repeats = data.format.group_size // wide.group_size
    scales = data.group_scales().astype(wide.scale_dtype).repeat(repeats, axis=1)
    values = np.array(data.format.codebook, np.int8)[data.values] if data.format.codebook else data.values
    zeros = None
    if wide.zero_points:
        zeros = np.zeros(scales.shape, np.int8) if data.zeros is None else data.zeros.repeat(repeats, axis=1)
    elif data.zeros is not None:
        differences = values - data.zeros.astype(np.int16).repeat(data.format.group_size, axis=1)
        values = differences.astype(np.int8)
        if (values != differences).any():
            raise InvalidInputError(f"a matrix of {data.format.bits}-bit values has a zero point far outside them")
    return QuantizedArray(format=wide, values=values, scales=scales, zeros=zeros)
