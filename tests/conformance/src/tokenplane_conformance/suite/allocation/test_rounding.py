"""A backend that rounds matrices itself gives exactly the arrays of core's `quantize`."""

import numpy as np
import pytest

from tokenplane import DTYPES, FLOAT_DTYPES, QuantFormat, quantize
from tokenplane_conformance.harness.formats import describe, each_width
from tokenplane_conformance.rules import expect


def hard_matrix(rig, bits, size):
    """Ordinary rows of sizes whose scales reach float16's subnormal numbers, and then the corner cases."""
    limit, columns = 1 << (bits - 1), 19 * size
    ordinary = rig.normal(24, columns) * 2.0 ** np.arange(-20, 4)[:, None]
    halves = rig.rng.integers(-2 * limit, 2 * limit + 1, (8, columns)) / 2  # Ties, once the scale is 1 or -1.
    halves[:, 5::size] = rig.rng.choice([-limit, limit], (8, 19))
    signs = rig.rng.choice([-1.0, 0.0, 1.0], (4, columns))  # The largest magnitude has both signs.
    return np.vstack([ordinary, halves, signs, np.zeros(columns), -np.zeros(columns), np.full(columns, 1e-30)])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@each_width
def test_a_matrix_is_rounded_as_core_rounds_it(rig, bits, dtype):
    declared = [format for format in rig.capabilities.weight_formats if format.feature == f"int{bits}"]
    for format in dict.fromkeys([*declared, QuantFormat(bits=bits, group_size=32)]):
        matrix = hard_matrix(rig, bits, format.group_size).astype(DTYPES[dtype])
        found, expected = rig.device.quantize_matrix(matrix, format), quantize(matrix, format)
        for name, array in expected.arrays.items():
            is_same = found.arrays[name].tobytes() == array.tobytes()
            expect(is_same, "quantize_matrix gives the arrays of tokenplane.quantize", f"{name}, {describe(format)}")


@each_width
def test_a_weight_that_is_not_finite_gives_a_scale_that_is_not(rig, bits):
    matrix = rig.normal(3, 64).astype(np.float32)
    matrix[:, 40] = np.nan, np.inf, -np.inf
    scales = rig.device.quantize_matrix(matrix, QuantFormat(bits=bits, group_size=32)).scales
    expect(np.isfinite(scales).tolist() == [[True, False]] * 3, "rounding does not hide a weight that is not finite")
