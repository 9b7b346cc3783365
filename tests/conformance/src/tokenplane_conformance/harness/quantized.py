"""Quantised weights that use all of what their format allows."""

from typing import Any

import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.quantized import levels

_ANY_INT8 = np.arange(-128, 128).astype(np.int8)
_FLOAT8_NANS = (0x7F, -1)  # As int8.


def every_value(format: QuantFormat) -> Array:
    """Each value that may be stored, from that of the lowest level to that of the highest."""
    values = np.array(format.value_range, np.int8)
    if format.float8:
        values = np.setdiff1d(values, _FLOAT8_NANS)
    return values[np.argsort(levels(format, values), kind="stable")]


def every_factor(format: QuantFormat) -> Array:
    """In rising order."""
    return _ANY_INT8 if format.factor_bits == 8 else np.arange(16, dtype=np.int8)


def level_limit(format: QuantFormat) -> float:
    """Half the span of the levels."""
    if format.float8 or format.codebook:
        return max(1, np.abs(levels(format, every_value(format)).astype(float)).max())
    return 1 << (format.bits - 1)


def factor_limit(format: QuantFormat) -> int:
    """The magnitude of the largest factor, which is 1 in a format that has none."""
    if format.supergroup_size is None:
        return 1
    return 128 if format.factor_bits == 8 else 15


def random_weight(rig: Rig, format: QuantFormat, outputs: int, blocks: int, value: int | None = None) -> QuantizedArray:
    """Weights of up to about 1, whose integers cover their whole range. Some scales and offsets are negative or zero.

    With `value`, every value is that one, every factor is the largest, and the scales and offsets have one sign.
    """
    rng, columns = rig.rng, blocks * format.block_size
    layout = format.layout((outputs, columns))
    arrays = {"values": _random_values(rig, format, outputs, columns)}
    scales = rng.uniform(0.5, 1, (outputs, blocks)) / level_limit(format) / factor_limit(format)
    if value is None:
        scales *= rng.choice([1, 1, 1, -1, -1, 0, 0.01], scales.shape)
    else:
        arrays["values"][...] = value
    arrays["scales"] = scales
    if format.zero_points:
        arrays["zeros"] = rng.integers(format.value_range.start, format.value_range.stop, scales.shape, np.int8)
    if format.offsets:
        offsets = rng.uniform(0.5, 1, scales.shape) / factor_limit(format)
        if value is None:  # Most pull their levels towards zero, as in a real weight.
            offsets *= np.where(scales < 0, 1, -1) * rng.choice([1, 1, 1, -0.5, 0], scales.shape)
        arrays["offsets"] = offsets
    factors = every_factor(format) if value is None else [max(every_factor(format).tolist(), key=abs)]
    for name in ("scale_factors", "offset_factors"):
        if name in layout:
            arrays[name] = rng.choice(factors, layout[name].shape)
    if format.column_orders:
        arrays["order"] = random_orders(rig, format, columns)
    return _from_arrays(format, arrays)


def random_orders(rig: Rig, format: QuantFormat, columns: int) -> Array:
    return np.array([rig.rng.permutation(columns) for _ in range(format.column_orders)], np.int32)


def _random_values(rig: Rig, format: QuantFormat, outputs: int, columns: int) -> Array:
    values = rig.rng.integers(format.value_range.start, format.value_range.stop, (outputs, columns), np.int8)
    if format.float8:
        values -= (values & 0x7F) == 0x7F  # Each NaN becomes the largest number of its sign.
    values[:, [0, -1]] = every_value(format)[[0, -1]]
    return values


def scaled(weight: QuantizedArray, factor: float | Array) -> QuantizedArray:
    """The weight with its scales and offsets multiplied by `factor`, and rounded to their dtype."""
    floats = {name: array for name, array in weight.arrays.items() if name in ("scales", "offsets")}
    changed = {name: array.astype(np.float64) * factor for name, array in floats.items()}
    return _from_arrays(weight.format, weight.arrays | changed)


def one_term_at_a_time(rig: Rig, format: QuantFormat, blocks: int) -> QuantizedArray:
    """A row for each value, zero point and factor that the format allows, in which all the weights are equal.

    The row's other terms are 0, 1 or a power of two, so no dtype has to round more than once. A sum of inputs of one
    sign then shows a single wrong integer, which a random weight hides if it is small or rare.
    """
    values = every_value(format)
    numbers = levels(format, values).astype(float)
    smallest_level = values[np.where(numbers == 0, np.inf, np.abs(numbers)).argmin()]
    step = 2.0 ** -np.ceil(np.log2(level_limit(format)))
    if format.float8:
        step = 2.0**-3  # The smallest subnormal is then a normal float16.
    usual: dict[str, Any] = {
        "values": smallest_level, "scales": step, "zeros": 0, "offsets": 0, "scale_factors": 1, "offset_factors": 1,
    }  # fmt: skip
    rows = [usual | {"values": value} for value in values]
    if format.zero_points:
        rows += [usual | {"zeros": zero} for zero in _ANY_INT8]
    if format.supergroup_size:
        rows += [usual | {"scale_factors": factor} for factor in every_factor(format)]
    if format.offsets:
        factors = every_factor(format) if format.supergroup_size else [1]
        rows += [usual | {"scales": 0, "offsets": -step, "offset_factors": factor} for factor in factors]

    columns = blocks * format.block_size
    arrays = {
        name: np.array([row[name] for row in rows]).repeat(shape[1]).reshape(shape)
        for name, (shape, _) in format.layout((len(rows), columns)).items()
        if name != "order"
    }
    if format.column_orders:
        arrays["order"] = random_orders(rig, format, columns)
    return _from_arrays(format, arrays)


def _from_arrays(format: QuantFormat, arrays: dict[str, Array]) -> QuantizedArray:
    """Each array is converted to the dtype that the format stores."""
    layout = format.layout(arrays["values"].shape)
    stored = {name: array.astype(layout[name].dtype, copy=False) for name, array in arrays.items()}
    return QuantizedArray(format=format, **stored)
