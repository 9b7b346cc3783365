"""The experts' MLPs. Quantised experts belong to this feature set too, so that they lower no other verdict."""

import math

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tokenplane import kernels
from tokenplane_conformance.harness.experts import (
    choice_for,
    clear_logits,
    mixture,
    random_matrices,
    random_routing,
    run_with_exact_experts,
)
from tokenplane_conformance.harness.formats import FEATURE_IDS, each_format, formats, with_orders
from tokenplane_conformance.harness.invariance import expect_same_bits, run_natively
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.quantized_kernels import try_experts
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.experts

each_phase = pytest.mark.parametrize("rows", [1, 19])
CLAMP = kernels.ClampedGate(limit=0.75, alpha=1.702)
BIASES = ("gate", "up", "down")


def routed(rig, rows, experts=6, top_k=2, **options):
    return random_routing(rig, rig.rows(rows), experts, top_k=top_k, **options)


@pytest.mark.essential
@pytest.mark.parametrize("rows", [1, 32])
def test_a_gated_mixture_of_ordinary_sizes(rig, rows):
    rig.run(mixture(rig, routed(rig, rows, 8, 2), 256, 128))


@pytest.mark.parametrize(
    ("rows", "experts", "top_k", "width", "inner"),
    [(1, 1, 1, 1, 1), (2, 3, 3, 7, 3), (5, 4, 2, 24, 40), (1, 5, 3, 129, 65), (33, 7, 2, 33, 17), (130, 3, 2, 48, 24)],
)
def test_awkward_shapes(rig, rows, experts, top_k, width, inner):
    rig.run(mixture(rig, routed(rig, rows, experts, top_k), width, inner, biases=BIASES * (rows % 2)))


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "no_gate"])
@pytest.mark.parametrize("function", kernels.ACTIVATIONS)
def test_each_function(rig, function, gated):
    rig.run(mixture(rig, routed(rig, 3, 3), function=function, gated=gated))


@pytest.mark.parametrize("matrix", BIASES)
def test_each_bias_alone(rig, matrix):
    rig.run(mixture(rig, routed(rig, 3, normalize=False), biases=(matrix,)))


@each_phase
def test_a_clamped_gate_with_biases(rig, rows):
    rig.run(mixture(rig, routed(rig, rows), clamp=CLAMP, biases=BIASES))


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "no_gate"])
@each_phase
def test_every_input_reaches_its_output_at_any_precision(rig, rows, gated):
    """Each matrix is a permutation, and each input is a power of two."""
    size = 96
    kernel = mixture(rig, routed(rig, rows, 3, 1), size, size, gated=gated, function="relu" if gated else "relu2")
    for matrix in filter(None, (kernel.gate, kernel.up, kernel.down)):
        rig.write(matrix, np.concatenate([np.eye(size)[rig.rng.permutation(size)] for _ in kernel.held]))
    rig.write(kernel.x, rig.rng.choice([0.5, 1, 2, 4], kernel.x.shape))
    run_with_exact_experts(rig, kernel)


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@each_phase
def test_weight_dtypes(rig, rows, dtype):
    rig.run(mixture(rig, routed(rig, rows), storage=dtype, down_storage=rig.capabilities.weight_dtypes[-1]))


@pytest.mark.parametrize("feature", FEATURE_IDS, ids=FEATURE_IDS.values())
@each_phase
def test_quantised_weights(rig, rows, feature):
    for format in each_format(rig, feature):
        try_experts(rig, format, rows)


@pytest.mark.parametrize("mix", ["float_down", "float_up", "two_widths"])
def test_matrices_in_different_formats(rig, mix):
    """A group size may divide the columns of one matrix and not those of the other."""
    wide, narrow, dtype = formats(rig, "int8")[0], formats(rig, "int4")[0], rig.capabilities.weight_dtypes[0]
    up, down, width, inner = {
        "float_down": (narrow, dtype, narrow.group_size, 40),
        "float_up": (dtype, wide, 24, wide.group_size),
        "two_widths": (narrow, wide, narrow.group_size, wide.group_size),
    }[mix]
    rig.run(mixture(rig, routed(rig, 5, 4), width, inner, storage=up, down_storage=down))


@pytest.mark.parametrize("features", ["affine-codebook-float8", "reordered-int4-affine"])
@each_phase
def test_a_gate_an_up_and_a_down_of_three_feature_sets(rig, rows, features):
    gate, up, down = (formats(rig, feature)[0] for feature in features.split("-"))
    width, inner = math.lcm(gate.block_size, up.block_size), down.block_size
    kernel = mixture(rig, routed(rig, rows, 3), width, inner, storage=up, down_storage=down)
    rig.run(attrs.evolve(kernel, gate=random_matrices(rig, 3 * inner, width, gate)))


@pytest.mark.parametrize("own_orders", ["up", "down"])
@each_phase
def test_column_orders_of_matrices_that_hold_only_some_experts(rig, rows, own_orders):
    """The orders are numbered as the held experts are. The other matrices have one order for all the experts."""
    shared = formats(rig, "reordered")[0]
    own, size = with_orders(shared, 3), shared.block_size
    up, down = (own, shared) if own_orders == "up" else (shared, own)
    rig.run(mixture(rig, routed(rig, rows, 6, 4), size, size, held=range(2, 5), storage=up, down_storage=down))


@each_phase
def test_matrices_that_hold_only_some_experts(rig, rows):
    rig.run(mixture(rig, routed(rig, rows, 9, 5), held=range(2, 7), biases=BIASES))


def test_all_rows_choose_the_same_experts(rig):
    kernel = mixture(rig, routed(rig, 140, 5), 32, 32)
    rig.write(kernel.routing.logits, np.tile([-3, 1, -3, -3, 2], (kernel.x.shape[0], 1)))
    rig.run(kernel)


def test_live_rows_are_right_beside_padding_that_holds_nan(rig):
    rows = rig.rows(32)
    kernel = mixture(rig, routed(rig, rows), live=rig.live(0, rows))
    for count in (0, 1, (rows + 3) // 4 + rows // 32, rows):
        x, logits = rig.normal(*kernel.x.shape), clear_logits(rig, kernel.routing)
        x[count:] = logits[count:] = np.nan
        rig.write(kernel.x, x)
        rig.write(kernel.routing.logits, logits)
        rig.write(kernel.live, [count])
        rig.run(kernel)


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "groups": 3}], ids=["softmax", "groups"])
def test_a_row_that_is_not_finite_spoils_no_other(rig, options):
    kernel = mixture(rig, routed(rig, 12, **options))
    x, logits = rig.contents(kernel.x).copy(), rig.contents(kernel.routing.logits).copy()
    logits[0::12], logits[2::12, 1], logits[4::12, 3], logits[6::12] = np.nan, np.nan, np.inf, -np.inf
    x[8::12, 5], x[10::12, 0] = np.nan, np.inf
    rig.write(kernel.x, x)
    rig.write(kernel.routing.logits, logits)
    rig.run(kernel)


@each_phase
def test_an_expert_that_holds_nan_spoils_no_row_that_does_not_choose_it(rig, rows):
    kernel = mixture(rig, routed(rig, rows), biases=BIASES)
    is_chosen = choice_for(rig, kernel.routing, rig.contents(kernel.routing.logits)).is_chosen
    spoilt = np.flatnonzero(~is_chosen[0])[:2]
    for buffer in (kernel.gate, kernel.up, kernel.down, kernel.gate_bias, kernel.up_bias, kernel.down_bias):
        data = rig.contents(buffer).copy()
        data.reshape(len(kernel.held), -1)[spoilt] = np.nan
        rig.write(buffer, data)
    rig.run(kernel)


@pytest.mark.essential
@pytest.mark.parametrize("rows", [1, 32])
def test_a_trace_follows_the_logits_that_its_buffer_holds_now(rig, rows):
    rows = rig.rows(rows)
    kernel = mixture(rig, routed(rig, rows), live=rig.live(0, rows))
    (trace,) = capture(rig, [kernel])
    to_the_last = np.tile([-3, -3, -3, -3, 1, 2], (rows, 1))
    for count, logits in ((rows, to_the_last), (rows, to_the_last[:, ::-1]), (math.ceil(rows / 3), None), (rows, None)):
        rig.write(kernel.x, rig.normal(*kernel.x.shape))
        rig.write(kernel.routing.logits, clear_logits(rig, kernel.routing) if logits is None else logits)
        rig.write(kernel.live, [count])
        rig.replay(trace, [kernel])


@pytest.mark.parametrize("feature", [None, *FEATURE_IDS], ids=["None", *FEATURE_IDS.values()])
def test_a_row_has_the_same_bits_in_batches_of_any_size(rig, feature):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    format, width, inner = None, 77, 45
    if feature:
        format = with_orders(formats(rig, feature)[0], 6)
        width, inner = (math.ceil(least / format.block_size) * format.block_size for least in (96, 64))
    alone = mixture(rig, routed(rig, 1, 6, 4), width, inner, storage=format, biases=("down",))
    (expected,) = run_natively(rig, alone)
    for rows in map(rig.rows, (2, 5, 16, 70)):
        routing, x, place = routed(rig, rows, 6, 4), rig.normal(rows, width, scale=3), rig.rng.integers(rows)
        logits = clear_logits(rig, routing)
        (x[place],), (logits[place],) = rig.contents(alone.x), rig.contents(alone.routing.logits)
        rig.write(routing.logits, logits)
        kernel = attrs.evolve(alone, x=rig.buffer(x), routing=routing, out=rig.output(rows, width))
        expect_same_bits(expected, run_natively(rig, kernel)[place], f"the row, among {rows},")
