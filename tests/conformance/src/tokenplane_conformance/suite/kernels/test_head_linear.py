"""The product of each head with a matrix of its own."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tokenplane import kernels
from tokenplane_conformance.harness.invariance import expect_same_bits, run_natively
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.oracle.estimate import computed
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.head_linear


def head_linear(rig, rows, heads, inputs, outputs, dtype=None, live=None):
    rows = rig.rows(rows)
    return kernels.HeadLinear(
        x=rig.buffer(rig.normal(rows, heads * inputs), name="x"),
        weight=rig.weight(rig.normal(heads * outputs, inputs, scale=inputs**-0.5), dtype),
        out=rig.output(rows, heads * outputs),
        live=live,
    )


@pytest.mark.essential
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 192, 576), (1, 576, 128), (32, 576, 128)])
def test_a_few_heads_of_real_sizes(rig, rows, inputs, outputs):
    rig.run(head_linear(rig, rows, 2, inputs, outputs))


@pytest.mark.parametrize(
    ("rows", "heads", "inputs", "outputs"),
    [(1, 1, 1, 1), (2, 3, 7, 5), (5, 4, 24, 40), (1, 17, 33, 17), (33, 2, 65, 49), (130, 3, 16, 24)],
)
def test_awkward_shapes(rig, rows, heads, inputs, outputs):
    rig.run(head_linear(rig, rows, heads, inputs, outputs))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize("rows", [1, 19])
def test_weight_dtypes(rig, rows, dtype):
    rig.run(head_linear(rig, rows, 3, 64, 32, dtype))


@pytest.mark.parametrize("rows", [1, 9])
def test_every_input_reaches_its_output_at_any_precision(rig, rows):
    heads, size = 3, 96
    kernel = head_linear(rig, rows, heads, size, size)
    rig.write(kernel.x, rig.rng.integers(-8, 9, kernel.x.shape))
    rig.write(kernel.weight, np.concatenate([np.eye(size)[rig.rng.permutation(size)] for _ in range(heads)]))
    expected = computed(kernel.out, rig.expected(kernel)[kernel.out].value, 0.0)
    rig.run(kernel)
    rule = "HeadLinear gives a product with one term, whose weight is 1, to within one rounding"
    expected.check(rig.contents(kernel.out), rule, kernel.out)


def test_a_trace_is_right_beside_padding_and_a_row_that_is_not_finite(rig):
    rows = rig.rows(32)
    kernel = head_linear(rig, rows, 3, 32, 64, live=rig.live(0, rows))
    (trace,) = capture(rig, [kernel])
    for count in (rows, 0, 1, (rows + 3) // 4 + rows // 32):
        x = rig.normal(*kernel.x.shape)
        x[2::8], x[count:] = np.inf, np.nan
        rig.write(kernel.x, x)
        rig.write(kernel.live, [count])
        rig.replay(trace, [kernel])


def test_a_row_has_the_same_bits_in_batches_of_any_size(rig):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    alone = head_linear(rig, 1, 3, 77, 45)
    (expected,) = run_natively(rig, alone)
    for rows in map(rig.rows, (2, 5, 16, 70)):
        x, place = rig.normal(rows, alone.x.shape[1], scale=3), rig.rng.integers(rows)
        (x[place],) = rig.contents(alone.x)
        kernel = attrs.evolve(alone, x=rig.buffer(x), out=rig.output(rows, len(expected)))
        expect_same_bits(expected, run_natively(rig, kernel)[place], f"the row, among {rows},")
