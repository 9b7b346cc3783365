"""The arithmetic of calibration, against float64 NumPy."""

import numpy as np
import pytest

from tokenplane import InvalidInputError, QuantFormat, quantize
from tokenplane_engine.building.calibration.cholesky import Cholesky
from tokenplane_engine.building.calibration.levels import Levels
from tokenplane_engine.building.calibration.rounding import Rounder

CODEBOOK = QuantFormat(
    bits=4, group_size=32, codebook=(-127, -90, -70, -51, -38, -25, -13, -6, 0, 7, 15, 28, 44, 60, 81, 110)
)
INT4, INT6, INT8 = (QuantFormat(bits=bits, group_size=32) for bits in (4, 6, 8))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(seed, tokens, columns):
    """Inputs that mostly lie in a few directions, as a trained model's do."""
    return normal(seed, tokens, 24) @ normal(100, 24, columns) + normal(seed + 50, tokens, columns)


def output_error(inputs, rounded, wanted):
    return np.square(inputs @ rounded.dequantize().T - wanted).mean()


@pytest.mark.parametrize("size", [300, 1, 128])
def test_the_factor_and_its_solutions_are_numpys(size):
    inputs = normal(0, 2 * size, size)
    matrix, right = inputs.T @ inputs, normal(1, size, 5)
    exact = matrix.astype(np.float64)
    factor = Cholesky(matrix)
    np.testing.assert_allclose(factor.lower, np.linalg.cholesky(exact), atol=1e-4)
    np.testing.assert_allclose(factor.solve(right.copy()), np.linalg.solve(exact, right), atol=1e-5)


@pytest.mark.parametrize("format", [CODEBOOK, INT6, INT8])
def test_a_number_gets_the_nearest_level(format):
    levels = np.array(format.codebook or format.value_range)
    numbers = normal(0, 5000) * np.float32(levels.max())
    nearest = np.abs(numbers[:, None] - levels).argmin(axis=1)
    found = Levels(format).nearest(numbers.copy())
    assert np.array_equal(found, levels[nearest])
    assert np.array_equal(Levels(format).values_of(found), np.array(format.value_range)[nearest])


def test_the_scale_search_comes_near_the_best_of_a_fine_grid():
    columns, importance = normal(0, 32, 200), np.exp(normal(1, 32))
    levels = np.array(CODEBOOK.codebook)

    def errors(scales):
        distances = np.abs(columns[..., None] - levels * scales[:, None].astype(np.float64)).min(axis=-1)
        return importance @ np.square(distances)

    best = np.min([errors(np.full(200, scale)) for scale in np.linspace(-0.04, 0.04, 400)], axis=0)
    (found,) = Levels(CODEBOOK).search_scales(columns, importance)
    assert errors(found).sum() < 1.1 * best.sum()


@pytest.mark.parametrize("format", [INT4, INT8])
def test_feeding_back_errors_halves_the_error_on_other_inputs(format):
    matrix, sample, other = normal(0, 48, 320), correlated(1, 4000, 320), correlated(2, 500, 320)
    rounded = Rounder(sample).round(matrix, format)
    wanted = other @ matrix.T
    assert output_error(other, rounded, wanted) < 0.5 * output_error(other, quantize(matrix, format), wanted)


@pytest.mark.parametrize("rows", [16, 96])  # The correction is computed in one way for few rows, and another for many.
def test_a_matrix_makes_up_for_errors_in_its_inputs(rows):
    matrix, exact, other = normal(0, rows, 64), normal(1, 4000, 64), normal(2, 500, 64)
    distortion = np.eye(64, dtype=np.float32) + 0.03 * normal(3, 64, 64)
    rounded = Rounder(exact @ distortion, exact).round(matrix, INT8)
    wanted = other @ matrix.T
    uncorrected = output_error(other @ distortion, quantize(matrix, INT8), wanted)
    assert output_error(other @ distortion, rounded, wanted) < 0.3 * uncorrected  # Half is corrected, by design.


def test_zeros_stay_zeros_and_inputs_of_zeros_do_no_harm():
    matrix = normal(0, 8, 64)
    matrix[2] = matrix[:, :32] = 0
    found = Rounder(np.zeros((100, 64), np.float32)).round(matrix, CODEBOOK).dequantize()
    assert not found[matrix == 0].any()
    assert np.square(found - matrix).sum() < 0.01 * np.square(matrix).sum()


def test_inputs_that_are_not_finite_are_refused():
    with pytest.raises(InvalidInputError, match="not finite"):
        Rounder(np.full((100, 32), np.nan, np.float32))
