"""Each chip holds some of the experts, and the chips' results are added up."""

import attrs
import pytest

from tokenplane_conformance.harness.experts import (
    clear_logits,
    mixture,
    random_routing,
    run_with_exact_experts,
    showing_the_routing,
)
from tokenplane_conformance.harness.formats import FEATURE_IDS, declared_formats, describe, with_orders
from tokenplane_conformance.harness.shards import ROWS, each_axis, expect_same_copies, run_on_chips
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.tensor_parallel


@pytest.mark.parametrize("first", [0, 3])
@pytest.mark.parametrize("rows", [1, 19])
def test_each_expert_gets_its_own_weight_at_any_precision(rig, rows, first):
    """Expert e gives its routing weight in column e. The kernel's experts start at `first`."""
    held = range(first, first + 2 * rig.chips)
    routing = random_routing(rig, rig.rows(rows), held.stop, top_k=3)
    rig.write(routing.logits, clear_logits(rig, routing))
    kernel = showing_the_routing(rig, routing, held, ROWS)
    run_with_exact_experts(rig, kernel)
    expect_same_copies(rig, kernel.out)


@each_axis("out")
@each_axis("x")
@pytest.mark.parametrize("axis", [None, ROWS], ids=["whole", "by_experts"])
def test_experts_with_biases_from_and_to_each_layout(rig, axis, x_axis, out_axis):
    routing = random_routing(rig, rig.rows(9), 2 * rig.chips, top_k=2)
    kernel = mixture(rig, routing, rig.chips * 32, biases=("gate", "up", "down"), shard_axis=axis)
    x = rig.buffer(rig.contents(kernel.x), name="x", shard_axis=x_axis)
    logits = rig.buffer(rig.contents(routing.logits), name="logits", shard_axis=x_axis)
    out = rig.output(*x.shape, shard_axis=out_axis)
    run_on_chips(rig, attrs.evolve(kernel, x=x, routing=attrs.evolve(routing, logits=logits), out=out))


def test_groups_and_constants_of_the_routing_count_all_the_experts(rig):
    fields = {"top_k": 3, "scoring": "sigmoid", "groups": rig.chips + 1, "top_groups": 2}
    routing = random_routing(rig, rig.rows(19), rig.chips * (rig.chips + 1), choice_bias=True, scales=True, **fields)
    rig.write(routing.logits, clear_logits(rig, routing))
    run_with_exact_experts(rig, showing_the_routing(rig, routing, shard_axis=ROWS))


def test_one_expert_with_no_gate_on_each_chip(rig):
    """Most chips then have no part in a row, and must add zeros to it."""
    routing = random_routing(rig, rig.rows(3), rig.chips, top_k=1)
    run_on_chips(rig, mixture(rig, routing, gated=False, function="relu2", shard_axis=ROWS))


@pytest.mark.parametrize("feature", FEATURE_IDS)
def test_quantized_experts(rig, feature):
    """In a reordered format, each expert has an order of its own."""
    formats, experts = declared_formats(rig, feature), 2 * rig.chips
    needs(formats, f"it declares no {feature} format")
    format = with_orders(formats[0], experts)
    rig.failed_at = f"format: {describe(format)}"
    routing = random_routing(rig, rig.rows(5), experts, top_k=2)
    run_on_chips(rig, mixture(rig, routing, format.block_size, format.block_size, storage=format, shard_axis=ROWS))
