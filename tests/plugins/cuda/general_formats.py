"""Every kind of quantised format, and what its arrays mean in float64."""

from contextlib import suppress
from itertools import product

import numpy as np

import tokenplane as tp

LEVELS = (-128, 127, 0, 1, -1, 5, -7, 19, -33, 64, -90, 100, 3, -2, 77, -56)
_CHOICES = {
    "bits": (2, 3, 4, 5, 6, 8),
    "scale_dtype": ("float16", "bfloat16", "float32"),
    "zero_points": (False, True),
    "offsets": (False, True),
    "factor_bits": (8, 4),
    "codebook": (None, LEVELS),
    "float8": (False, True),
}


def every_format(group_size, **fields):
    """Each valid choice of the other fields. A supergroup has three groups."""
    formats = []
    for supergroup_size, *choice in product((None, 3 * group_size), *_CHOICES.values()):
        chosen = dict(zip(_CHOICES, choice, strict=True)) | fields
        with suppress(tp.InvalidInputError):
            formats.append(tp.QuantFormat(group_size=group_size, supergroup_size=supergroup_size, **chosen))
    return formats


def any_weight(rng, format, rows, columns, exponents=0):
    """Each integer is drawn from all that it may be. The scales and offsets of a row are about 2 ** `exponents`."""
    arrays = {}
    for name, (shape, dtype) in format.layout((rows, columns)).items():
        if name == "order":
            array = np.argsort(rng.random(shape))
        elif name in ("scales", "offsets"):
            array = rng.uniform(0.25, 1, shape) * rng.choice([1, 1, -1, -1, 0], shape) * 2.0 ** np.c_[exponents]
        elif name == "values":
            array = rng.integers(format.value_range.start, format.value_range.stop, shape)
            array[format.float8 & (array % 128 == 127)] = 0  # NaN
        else:
            array = rng.integers(*((0, 16) if format.factor_bits == 4 else (-128, 128)), shape)
        arrays[name] = array.astype(dtype)
    return tp.QuantizedArray(format=format, **arrays)


def in_float64(weight):
    """The matrix, and for each weight the sum of the magnitudes of its two terms."""
    format, (rows, columns) = weight.format, weight.shape

    def for_each_column(array, absent):
        return absent if array is None else array.astype(np.float64).repeat(columns // array.shape[1], axis=1)

    levels = weight.values.astype(np.int64)
    if format.codebook:
        levels = np.array(format.codebook)[levels]
    if format.float8:
        exponent, mantissa = levels >> 3 & 15, levels & 7
        magnitude = np.where(exponent > 0, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
        levels = np.where(levels < 0, -magnitude, magnitude)
    scales = for_each_column(weight.scales, 1) * for_each_column(weight.scale_factors, 1)
    products = (levels - for_each_column(weight.zeros, 0)) * scales
    offsets = for_each_column(weight.offsets, 0) * for_each_column(weight.offset_factors, 1)
    stored = np.stack([products + offsets, np.abs(products) + np.abs(offsets)])
    if weight.order is None:
        return stored
    placed = np.empty_like(stored)
    placed[:, np.arange(rows)[:, None], weight.order.repeat(rows // len(weight.order), axis=0)] = stored
    return placed
