import math

import numpy as np
import pytest

from tokenplane import kernels

BINARY = {"add": kernels.Add, "multiply": kernels.Multiply}
SHAPES = [pytest.param(32, 1536, marks=pytest.mark.essential), (1, 1), (3, 7), (130, 33)]


def activate(rig, x, function, in_place=False):
    x = rig.buffer(x[: rig.rows(len(x))], name="x")
    rig.run(kernels.Activation(x=x, function=function, out=x if in_place else rig.output(*x.shape)))


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_silu_in_place(rig, rows, width):
    activate(rig, rig.normal(rows, width, scale=3), "silu", in_place=True)


@pytest.mark.parametrize("function", kernels.ACTIVATIONS)
def test_an_activation_over_its_curve(rig, function):
    activate(rig, rig.rng.permutation(np.linspace(-12, 12, 7 * 143)).reshape(7, 143), function)


@pytest.mark.parametrize("function", kernels.ACTIVATIONS)
def test_an_activation_stays_finite_far_out(rig, function):
    most = math.sqrt(rig.precision.largest) / 2 if function == "relu2" else rig.precision.largest / 4
    sizes = np.minimum([0, 1e-30, 1e-4, 11.1, 17, 44.5, 87, 88.8, 89, 104, 128, 710, 1e4, 1e10, 1e20, 1e38], most)
    activate(rig, np.concatenate([sizes, -sizes])[None], function)


@pytest.mark.parametrize(("rows", "width"), SHAPES)
@pytest.mark.parametrize("operation", BINARY)
def test_binary(rig, operation, rows, width):
    x, y = (rig.buffer(rig.normal(rig.rows(rows), width), name=name) for name in "xy")
    rig.run(BINARY[operation](x=x, y=y, out=rig.output(*x.shape)))


@pytest.mark.parametrize("aliased", ["x", "y", "both"])
@pytest.mark.parametrize("operation", BINARY)
def test_binary_in_place(rig, operation, aliased):
    x, y = (rig.buffer(rig.normal(rig.rows(5), 75), name=name) for name in "xy")
    rig.run(BINARY[operation](x=x, y=x if aliased == "both" else y, out=y if aliased == "y" else x))


@pytest.mark.parametrize("operation", BINARY)
def test_binary_over_the_whole_range(rig, operation):
    reach = math.log(rig.precision.largest / 8) / (2 if operation == "multiply" else 1)
    x, y = (rig.buffer(rig.rng.choice([-1, 1], (1, 256)) * np.exp(rig.rng.uniform(-reach, reach, 256))) for _ in "xy")
    rig.run(BINARY[operation](x=x, y=y, out=rig.output(1, 256)))
