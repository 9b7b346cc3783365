import math

import attrs
import numpy as np
import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.invariance import expect_same_bits, run_natively
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.oracle.precision import LARGEST
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.encoder


def layer_norm(rig, x, eps=1e-5, has_bias=True, in_place=False, live=None):
    x = rig.buffer(x[: rig.rows(len(x))], name="x")
    return kernels.LayerNorm(
        x=x,
        weight=rig.constant(rig.normal(x.shape[1])),
        bias=rig.constant(rig.normal(x.shape[1])) if has_bias else None,
        eps=eps,
        out=x if in_place else rig.output(*x.shape),
        live=live,
    )


def random_rows(rig, rows, width):
    """Each row has a mean and a spread of its own."""
    return (rig.normal(rows, width) + rig.normal(rows, 1)) * rig.rng.uniform(0.3, 3, (rows, 1))


@pytest.mark.essential
@pytest.mark.parametrize(("width", "eps"), [(384, 1e-12), (1152, 1e-6)])
def test_the_widths_of_real_models(rig, width, eps):
    rig.run(layer_norm(rig, random_rows(rig, 32, width), eps))


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (2, 2), (3, 7), (5, 65), (130, 33), (2, 4099), (1, 8200)])
def test_awkward_shapes(rig, rows, width):
    rig.run(layer_norm(rig, random_rows(rig, rows, width)))


@pytest.mark.parametrize("in_place", [False, True], ids=["apart", "in_place"])
@pytest.mark.parametrize("has_bias", [False, True], ids=["no_bias", "bias"])
def test_with_and_without_a_bias(rig, has_bias, in_place):
    rig.run(layer_norm(rig, random_rows(rig, 5, 96), has_bias=has_bias, in_place=in_place))


def test_every_column_counts_at_any_precision(rig):
    """A row has only two terms, which cancel. So a sum in 16 bits is as good as exact."""
    x = np.eye(48) - np.roll(np.eye(48), 7, axis=1)
    rig.run(layer_norm(rig, x))


@pytest.mark.parametrize("width", [64, 77, 384])
def test_a_mean_far_above_the_spread(rig, width):
    """The variance is then lost in mean(x ** 2) - mean(x) ** 2, and columns that pad a row must not count."""
    mean = min(2**12, 1 / (8 * rig.precision.stored))
    rig.run(layer_norm(rig, rig.normal(4, width) + mean * np.array([[1], [-1], [0.3], [0]])))


@pytest.mark.parametrize("eps", [0.0, 1e-6, 1e-2, 1.0])
def test_eps_is_added_to_the_variance(rig, eps):
    floor = 0.05 if rig.precision.largest < 1e5 else 1e-4  # Squares must stay normal numbers in float16.
    rig.run(layer_norm(rig, rig.normal(4, 64, scale=max(math.sqrt(eps), floor)), eps))


def test_a_row_of_equal_values_gives_the_bias(rig):
    rig.run(layer_norm(rig, np.array([[0], [1], [-0.75]]).repeat(64, axis=1), eps=1e-3))


def test_values_whose_squares_only_the_accumulator_holds(rig):
    size = min(rig.precision.largest / 8, math.sqrt(LARGEST[rig.precision.accumulation_dtype] / 64) / 8)
    x = rig.normal(3, 64, scale=size)
    x[2, 1:] /= 1000
    rig.run(layer_norm(rig, x))


def test_a_trace_is_right_beside_padding_and_a_row_that_is_not_finite(rig):
    rows = rig.rows(32)
    kernel = layer_norm(rig, random_rows(rig, rows, 64), live=rig.live(0, rows))
    (trace,) = capture(rig, [kernel])
    for count in (rows, 0, 1, (rows + 3) // 4 + rows // 32):
        x = random_rows(rig, rows, 64)
        x[2::8, 5], x[count:] = np.inf, np.nan
        rig.write(kernel.x, x)
        rig.write(kernel.live, [count])
        rig.replay(trace, [kernel])


def test_a_row_has_the_same_bits_in_batches_of_any_size(rig):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    alone = layer_norm(rig, random_rows(rig, 1, 333))
    (expected,) = run_natively(rig, alone)
    for rows in map(rig.rows, (2, 5, 16, 70)):
        x, place = random_rows(rig, rows, 333), rig.rng.integers(rows)
        (x[place],) = rig.contents(alone.x)
        kernel = attrs.evolve(alone, x=rig.buffer(x), out=rig.output(*x.shape))
        expect_same_bits(expected, run_natively(rig, kernel)[place], f"the row, among {rows},")
