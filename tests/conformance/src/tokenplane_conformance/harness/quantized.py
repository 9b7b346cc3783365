"""Quantised weights that use all of what their format allows."""

import numpy as np
import pytest

from tokenplane import QuantFormat, QuantizedArray
from tokenplane_conformance.harness.rig import Rig

each_width = pytest.mark.parametrize(
    "bits", [pytest.param(8, marks=pytest.mark.int8), pytest.param(4, marks=pytest.mark.int4)]
)


def formats(rig: Rig, bits: int) -> list[QuantFormat]:
    """The declared ones; or, if there are none, the one that the engine would then put on the fallback backend."""
    declared = [format for format in rig.capabilities.weight_formats if format.bits == bits]
    return declared or [QuantFormat(bits=bits, group_size=32)]


def random_weight(rig: Rig, format: QuantFormat, outputs: int, groups: int, value: int | None = None) -> QuantizedArray:
    """Values and zero points over the whole signed range, or all at `value`. Some scales are negative or zero."""
    limit, shape = 1 << (format.bits - 1), (outputs, groups * format.group_size)
    values = rig.rng.integers(-limit, limit, shape, np.int8)
    values[:, 0], values[:, -1] = -limit, limit - 1
    scales = rig.rng.uniform(0.5, 1, (outputs, groups)) / limit
    if value is None:
        scales *= rig.rng.choice([1, 1, 1, -1, -1, 0, 0.01], scales.shape)
    else:
        values[...] = value
    zeros = rig.rng.integers(-limit, limit, scales.shape, np.int8) if format.zero_points else None
    return QuantizedArray(format=format, values=values, scales=scales.astype(format.scale_dtype), zeros=zeros)
