"""Which experts a row chooses, and with what weights. The experts here put those weights into the output."""

import attrs
import numpy as np
import pytest

from tokenplane_conformance.harness.experts import (
    clear_logits,
    random_routing,
    run_with_exact_experts,
    showing_the_routing,
)
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.experts

each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
OPTIONS = {
    "plain": {},
    "scales": {"scales": True},
    "choice_bias": {"choice_bias": True},
    "groups": {"groups": 4, "top_groups": 2},
    "all": {"scales": True, "choice_bias": True, "groups": 3, "top_groups": 1},
}


def run_random(rig, rows, experts, held=None, **options):
    routing = random_routing(rig, rig.rows(rows), experts, **options)
    rig.write(routing.logits, clear_logits(rig, routing))
    run_with_exact_experts(rig, showing_the_routing(rig, routing, held))


def run_given(rig, logits, bias=None, **options):
    logits = np.array(logits, float)[: rig.rows(len(logits))]
    routing = random_routing(rig, *logits.shape, choice_bias=bias is not None, **options)
    rig.write(routing.logits, logits)
    if bias is not None:
        rig.write(routing.choice_bias, bias)
    run_with_exact_experts(rig, showing_the_routing(rig, routing))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("normalize", [True, False], ids=["normalized", "raw"])
@each_scoring
def test_each_way_of_choosing_and_weighting(rig, scoring, normalize, options):
    run_random(rig, 12, 12, top_k=3, scoring=scoring, normalize=normalize, **OPTIONS[options])


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (2, 1), (7, 7), (33, 10), (70, 22)])
def test_awkward_counts(rig, experts, top_k):
    run_random(rig, 3, experts, top_k=top_k, normalize=top_k > 1)


@pytest.mark.parametrize(("groups", "top_groups", "top_k"), [(8, 4, 8), (4, 4, 3), (16, 3, 6), (2, 1, 1)])
def test_awkward_groups(rig, groups, top_groups, top_k):
    options = {"groups": groups, "top_groups": top_groups, "scoring": "sigmoid", "choice_bias": True}
    run_random(rig, 6, 32, top_k=top_k, **options)


@pytest.mark.parametrize("rows", [1, 5])
@each_scoring
def test_of_equal_experts_the_lower_numbers_are_chosen(rig, scoring, rows):
    logits = np.full((5, 40), -2.0)
    logits[0, [1, 9, 17, 33, 39]] = 1
    logits[1] = 0
    logits[2, [38, 39]] = 1
    logits[3, 5], logits[3, 30:] = 2, 0.5
    logits[4, ::2], logits[4, 1::2] = -0.0, 0.0
    run_given(rig, logits[:rows], top_k=3, scoring=scoring)


@each_scoring
def test_of_equal_groups_the_lower_numbers_are_chosen(rig, scoring):
    high, low = [1, 0, -2], [-2, -2, -2]
    logits = [low + high + high[::-1] + high, high + high + high + high, low + low + low + high]
    run_given(rig, logits, top_k=4, groups=4, top_groups=2, scoring=scoring)


def test_a_group_is_ranked_by_its_two_best_experts(rig):
    """The first group has the best expert, the second has the largest total, and the third wins."""
    logits = [[4, -4, -4, -4, 0.2, 0.2, 0.2, 0.2, -4, 1, -4, 2]]
    run_given(rig, logits, top_k=2, groups=3, top_groups=1, scoring="sigmoid")


def test_a_dropped_group_loses_to_experts_whose_merits_are_negative(rig):
    bias = [-2, -2, -2, -2, -1, -1, -1, -1]
    run_given(rig, [[0, 1, 0, 1, -2, 1, 0, -1]], bias, top_k=2, groups=2, top_groups=1, scoring="sigmoid")


def test_a_large_choice_bias_keeps_its_small_differences(rig):
    """Trained biases are alike in their first digits. In 16 bits these would be equal."""
    needs(rig.precision.accumulation_dtype == "float32", "it does not declare float32 accumulation")
    bias = 40 + np.arange(6) * 0.002
    run_given(rig, [[-3, -3, -3, -3, -3, -3], [0, -3, -3, -3, -3, -3]], bias, top_k=2, scoring="sigmoid")


def test_constants_in_the_activation_dtype(rig):
    constants = {
        "choice_bias": rig.constant(rig.normal(8, scale=0.1)),
        "scales": rig.constant(rig.rng.uniform(1, 3, 8)),
    }
    routing = attrs.evolve(random_routing(rig, rig.rows(4), 8, top_k=2), **constants)
    rig.write(routing.logits, clear_logits(rig, routing))
    run_with_exact_experts(rig, showing_the_routing(rig, routing))


@pytest.mark.parametrize("offset", [120, -120])
def test_logits_that_overflow_a_plain_exponential(rig, offset):
    logits = [rig.rng.permutation(8) + offset for _ in range(3)]
    run_given(rig, logits, top_k=2, normalize=False)


@pytest.mark.parametrize("held", [range(5), range(5, 9), range(11, 12)], ids=["first", "middle", "last"])
def test_a_chosen_expert_that_is_not_held_adds_nothing(rig, held):
    run_random(rig, 12, 12, held, top_k=3, scales=True, choice_bias=True)
