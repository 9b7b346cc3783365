import numpy as np
import pytest

import tokenplane as tp
from tokenplane import kernels

SHAPES = [(1, 1, 1), (2, 7, 3), (5, 33, 17), (7, 64, 65), (13, 127, 49), (33, 200, 130), (130, 96, 48), (1, 515, 257)]


def linear(rig, x, weight, dtype=None, bias=None):
    return kernels.Linear(
        x=rig.buffer(x, name="x"),
        weight=rig.weight(weight, dtype),
        bias=None if bias is None else rig.constant(bias),
        out=rig.output(len(x), len(weight)),
    )


@pytest.mark.essential
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 1536), (1, 1536, 576), (32, 576, 192)])
def test_the_shapes_of_a_real_model(rig, rows, inputs, outputs):
    rig.run(linear(rig, rig.normal(rig.rows(rows), inputs), rig.normal(outputs, inputs, scale=0.05)))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_awkward_shapes(rig, rows, inputs, outputs, dtype):
    rig.run(linear(rig, rig.normal(rig.rows(rows), inputs), rig.normal(outputs, inputs), dtype))


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 200), (200, 1)])
@pytest.mark.parametrize("rows", [1, 19])
def test_one_input_or_one_output(rig, rows, inputs, outputs):
    """The engine takes a row's mean, and spreads one column over a row, with such products."""
    for dtype in rig.capabilities.weight_dtypes:
        rig.run(linear(rig, rig.normal(rig.rows(rows), inputs), rig.normal(outputs, inputs), dtype))


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 96), (5, 33, 17), (33, 1100, 130)])
def test_a_bias_is_added_once_to_each_row(rig, rows, inputs, outputs):
    x, weight = rig.normal(rig.rows(rows), inputs), rig.normal(outputs, inputs, scale=inputs**-0.5)
    rig.run(linear(rig, x, weight, bias=rig.normal(outputs, scale=4)))


@pytest.mark.parametrize("rows", [1, 16])
def test_a_long_sum_keeps_the_declared_precision(rig, rows):
    rig.run(linear(rig, rig.normal(rig.rows(rows), 4096), rig.normal(32, 4096, scale=0.05)))


@pytest.mark.parametrize("inputs", [96, 1031])
@pytest.mark.parametrize("rows", [1, 9])
def test_every_input_reaches_its_output_at_any_precision(rig, rows, inputs):
    """With one term in each sum, no declared precision can hide a missing one."""
    weight = np.eye(inputs)[rig.rng.permutation(inputs)]
    rig.run(linear(rig, rig.rng.choice([-2, -1, 1, 2], (rig.rows(rows), inputs)), weight))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize("size", ["large", "small", "outliers"])
def test_extreme_values(rig, size, dtype):
    x, weight = rig.normal(rig.rows(4), 128), rig.normal(32, 128, scale=0.1)
    narrow = rig.precision.largest < 1e5
    if size == "outliers":
        x[:, ::37] *= 1000
    elif size == "large":
        x *= 2000 if narrow else 1e30
    else:
        x *= 1e-2 if narrow else 1e-20
        weight *= 1 if narrow else 1e-4  # Subnormal in float16.
    rig.run(linear(rig, x, weight, dtype))


def test_a_rewritten_weight_takes_effect(rig):
    kernel = linear(rig, rig.normal(rig.rows(3), 64), rig.normal(48, 64))
    rig.run(kernel)
    rig.write(kernel.weight, rig.normal(5, 64), 14)
    rig.run(kernel)
    rig.device.copy(other := rig.weight(rig.normal(48, 64)), kernel.weight)
    rig.note(kernel.weight, rig.contents(other))
    rig.run(kernel)
