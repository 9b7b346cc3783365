import numpy as np
import pytest

from tokenplane import Purpose, kernels

WIDTHS = [1, 7, 64, 1001, 70_001]


def hard_rows(rig, width):
    """Winners at either end, ties near and far, nothing above zero, signed zeros and the largest values."""
    x = rig.normal(10, width, scale=2)
    x[1, 0] = x[2, -1] = 20
    x[3, rig.rng.integers(0, width, 5)] = 20
    x[4] = -np.abs(x[4]) - 100
    x[5] = 1.5
    x[6] = np.round(x[6])
    x[7] = np.where(np.arange(width) % 2, 0.0, -0.0)
    x[8] *= rig.precision.largest / 32
    x[9] = -rig.precision.largest * 0.99
    return x


def spoiled_rows(rig, width):
    x = rig.normal(8, width)
    for row, (column, value) in enumerate((c, v) for c in (0, -1) for v in (np.nan, np.inf, -np.inf)):
        x[row, column] = value
    x[7, width // 2] = np.nan
    return x


ROWS = {"finite": hard_rows, "not_finite": spoiled_rows}


def in_steps(rig, x):
    return [x[start : start + rig.rows(len(x))] for start in range(0, len(x), rig.rows(len(x)))]


def top_k(rig, x, k, temperatures):
    rows = len(x)
    return kernels.TopK(
        x=rig.buffer(x),
        temperatures=rig.buffer(np.resize(temperatures, rows), Purpose.INPUT, "float32"),
        out=rig.output(rows, k, dtype="int32"),
        probabilities=rig.output(rows, k, dtype="float32", name="probabilities"),
    )


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("rows", ROWS)
def test_argmax(rig, rows, width):
    for x in in_steps(rig, ROWS[rows](rig, width)):
        rig.run(kernels.Argmax(x=rig.buffer(x), out=rig.output(len(x), dtype="int32")))


@pytest.mark.parametrize(("width", "k"), [(1, 1), (7, 7), (64, 1), (160, 64), (1001, 5), (300, 257), (70_001, 64)])
@pytest.mark.parametrize("rows", ROWS)
def test_top_k(rig, rows, width, k):
    for x in in_steps(rig, ROWS[rows](rig, width)):
        rig.run(top_k(rig, x, k, [1, 0.7, 2]))


def test_each_row_has_its_own_temperature_from_the_whole_range(rig):
    rig.run(top_k(rig, rig.normal(rig.rows(7), 500, scale=3), 16, [1e-6, 1e6, 1e-3, 0.1, 1, 10, 1e3]))
