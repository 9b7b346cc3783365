import math

import numpy as np
import pytest

from tokenplane import kernels
from tokenplane_conformance.oracle.precision import LARGEST


def norm(rig, x, size=None, eps=1e-5, in_place=False):
    x = rig.buffer(x[: rig.rows(len(x))], name="x")
    weight = rig.constant(rig.normal(size or x.shape[1]))
    return kernels.RmsNorm(x=x, weight=weight, eps=eps, out=x if in_place else rig.output(*x.shape))


@pytest.mark.parametrize(
    ("rows", "width"),
    [pytest.param(32, 576, marks=pytest.mark.essential), (1, 1), (3, 7), (5, 65), (130, 33), (2, 4099)],
)
def test_whole_rows(rig, rows, width):
    rig.run(norm(rig, rig.normal(rows, width) * rig.rng.uniform(0.2, 3, (rows, 1)) + 0.5))


@pytest.mark.parametrize("in_place", [False, True], ids=["apart", "in_place"])
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (4, 64), (3, 10), (2, 128)])
def test_each_head_by_itself(rig, heads, size, in_place):
    x = rig.normal(5, heads, size) * np.arange(1, heads + 1)[:, None]
    rig.run(norm(rig, x.reshape(5, -1), size, in_place=in_place))


@pytest.mark.parametrize("eps", [0.0, 1e-6, 1e-2, 1.0])
def test_eps_is_added_to_the_mean_square(rig, eps):
    floor = 0.05 if rig.precision.largest < 1e5 else 0  # Squares must stay normal numbers in float16.
    x = rig.normal(4, 64, scale=max(math.sqrt(eps), floor) or 1e-4)
    x[1] *= eps < 1e-3 or 0
    rig.run(norm(rig, x, eps=eps))


def test_values_whose_squares_only_the_accumulator_holds(rig):
    size = min(rig.precision.largest / 8, math.sqrt(LARGEST[rig.precision.accumulation_dtype] / 64) / 8)
    x = rig.normal(3, 64, scale=size)
    x[2, 1:] /= 1000
    rig.run(norm(rig, x))
