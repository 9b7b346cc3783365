"""Faults in a mixture of experts: in its routing, in its MLPs, and in how it groups the rows."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_indices import TiledWithoutWarmUp, sweep_of, wrapped_rows
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import StagedExperts, rounded
from tests.support.sound_backends import Plain, Queued, held, holding, run
from tokenplane import hookimpl, kernels

ROUTING, EXPERTS = "kernels/test_routing.py", "kernels/test_experts.py"


def wrong_stage(stage, selector, base=TiledWithoutWarmUp, **declared):
    """Makes a backend from a function that replaces one method of `StagedExperts`.

    By default the backend declares the lowest precision, behind which a fault is the hardest to see.
    """

    def make(function):
        def launch(k):
            type("Faulty", (StagedExperts,), {stage: function})(k).run()

        launch.__name__ = function.__name__
        return wrong(kernels.Experts, selector, base=base, **declared)(launch)

    return make


def with_routing(k, **fields):
    return attrs.evolve(k, routing=attrs.evolve(k.routing, **fields))


# Routing


@wrong_stage("best", f"{ROUTING}::test_of_equal_experts_the_lower_numbers_are_chosen")
def gives_a_tie_to_the_higher_expert(self, values, count):
    return np.argsort(values, axis=1, kind="stable")[:, -count:]


@wrong_stage("ranks", f"{ROUTING}::test_of_equal_groups_the_lower_numbers_are_chosen")
def gives_a_tie_to_the_higher_group(self, groups):
    return StagedExperts.ranks(self, groups) + np.arange(groups.shape[1]) * 1e-6


@wrong_stage("ranks", f"{ROUTING}::test_a_group_is_ranked_by_its_two_best_experts")
def ranks_a_group_by_its_best_expert(self, groups):
    return groups.max(axis=2)


@wrong_stage("ranks", f"{ROUTING}::test_a_group_is_ranked_by_its_two_best_experts")
def ranks_a_group_by_all_its_experts(self, groups):
    return groups.sum(axis=2)


@wrong_stage("within_groups", f"{ROUTING}::test_a_dropped_group_loses_to_experts_whose_merits_are_negative")
def gives_a_dropped_group_merits_of_zero(self, merits):
    return StagedExperts.within_groups(self, merits, dropped=0)


@wrong_stage("merits", f"{ROUTING}::test_a_large_choice_bias_keeps_its_small_differences", base=Queued)
def adds_the_choice_bias_in_16_bits(self, scores):
    return self.stored(StagedExperts.merits(self, scores))


@wrong_stage("weights", ROUTING)
def weights_by_the_biased_scores(self, scores, chosen):
    return StagedExperts.weights(self, self.merits(scores), chosen)


@wrong_stage("weights", ROUTING)
def normalises_over_the_held_experts_only(self, scores, chosen):
    return StagedExperts.weights(self, scores * np.isin(np.arange(scores.shape[1]), self.k.held), chosen)


@wrong_stage("scores", f"{ROUTING}::test_logits_that_overflow_a_plain_exponential")
def takes_a_softmax_without_the_largest_logit(self, logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@wrong(kernels.Experts, ROUTING, base=TiledWithoutWarmUp)
def always_normalises(k):
    run(with_routing(k, normalize=True))


@wrong(kernels.Experts, ROUTING, base=TiledWithoutWarmUp)
def ignores_the_scales(k):
    run(with_routing(k, scales=None))


@wrong(kernels.Experts, ROUTING, base=TiledWithoutWarmUp)
def ignores_the_choice_bias(k):
    run(with_routing(k, choice_bias=None))


@wrong(kernels.Experts, ROUTING, base=TiledWithoutWarmUp)
def takes_its_matrices_for_the_first_experts(k):
    run(attrs.evolve(k, first_expert=0))


# The MLPs


@wrong(kernels.Experts, EXPERTS, base=TiledWithoutWarmUp)
def swaps_the_gate_and_up(k):
    run(attrs.evolve(k, gate=k.up, up=k.gate) if k.gate else k)


@wrong(kernels.Experts, EXPERTS, base=TiledWithoutWarmUp)
def ignores_the_clamp(k):
    run(attrs.evolve(k, clamp=None))


@wrong_stage("hidden", EXPERTS, base=Queued)
def clamps_the_gate_from_below_too(self, gate, up):
    clamp = self.k.clamp
    return StagedExperts.hidden(self, gate.clip(-clamp.limit) if clamp else gate, up)


@wrong(kernels.Experts, f"{EXPERTS}::test_each_function", base=Queued)
def takes_relu_for_relu2(k):
    run(attrs.evolve(k, function=k.function.removesuffix("2")))


@wrong_stage("project", f"{EXPERTS}::test_each_bias_alone")
def gives_every_expert_the_first_bias(self, x, matrix, bias, index):
    product = StagedExperts.project(self, x, matrix, None, index)
    return product if bias is None else product + held(bias)[: product.shape[1]]


@wrong_stage("project", f"{EXPERTS}::test_every_input_reaches_its_output_at_any_precision")
def drops_the_inputs_past_the_last_64(self, x, matrix, bias, index):
    return StagedExperts.project(self, x * (np.arange(x.shape[1]) < x.shape[1] // 64 * 64), matrix, bias, index)


@wrong_stage("hidden", EXPERTS, base=Plain)
def keeps_the_hidden_values_in_float16(self, gate, up):
    return rounded(StagedExperts.hidden(self, gate, up), "float16")


@wrong_stage("project", f"{EXPERTS}::test_quantised_weights", base=Queued)
def reads_every_experts_integers_with_the_first_scales(self, x, matrix, bias, index):
    weight = matrix.handle.read(0, matrix.shape[0])
    scales = np.tile(weight.scales[: len(weight.scales) // len(self.k.held)], (len(self.k.held), 1))
    matrix = holding(matrix, attrs.evolve(weight, scales=scales).dequantize())
    return StagedExperts.project(self, x, matrix, bias, index)


# Grouping the rows


@wrong_stage("rows_of", f"{EXPERTS}::test_all_rows_choose_the_same_experts")
def gives_an_expert_twice_its_fair_share_of_rows(self, chosen, expert):
    rows, places = np.nonzero(chosen == expert)
    capacity = 2 * chosen.size // len(self.k.held)
    return rows[:capacity], places[:capacity]


@wrong(kernels.Experts, f"{EXPERTS}::test_an_expert_that_holds_nan_spoils_no_row_that_does_not_choose_it")
def multiplies_an_unchosen_expert_by_zero(k):
    run(k)
    held(k.out)[:] += 0 * held(k.down).astype(np.float32).sum()


@wrong(kernels.Experts, f"{EXPERTS}::test_a_row_that_is_not_finite_spoils_no_other")
def gathers_rows_with_a_product(k):
    run(k, x=np.eye(k.x.shape[0]) @ held(k.x))


@wrong(kernels.Experts, f"{EXPERTS}::test_a_row_has_the_same_bits_in_batches_of_any_size", batch_invariant=True)
def sums_in_another_order_when_it_groups_rows(k):
    if k.x.shape[0] == 1:
        run(k)
    else:
        StagedExperts(k).run()


@caught_by(f"{EXPERTS}::test_a_trace_follows_the_logits_that_its_buffer_holds_now")
class RoutesOnceAtCapture(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [with_routing(k, logits=holding(k.routing.logits, held(k.routing.logits).copy())) for k in step.kernels]


# Sizes


@wrong_stage("rows_of", sweep_of("Experts-experts"), base=Queued)
def numbers_its_experts_in_8_bits(self, chosen, expert):
    return np.nonzero(chosen % 256 == expert)


@wrong_stage("best", sweep_of("Experts-top_k"), base=Queued)
def chooses_at_most_16_experts(self, values, count):
    return StagedExperts.best(self, values, count if values.shape[1] == self.routing.groups else min(count, 16))


@wrong_stage("within_groups", sweep_of("Experts-groups"), base=Queued)
def ignores_more_than_8_groups(self, merits):
    return merits if self.routing.groups > 8 else StagedExperts.within_groups(self, merits)


@wrong_stage("project", sweep_of("Experts-offset"), base=Queued)
def finds_an_experts_matrix_with_a_signed_32_bit_offset(self, x, matrix, bias, index):
    stride = matrix.shape[0] // len(self.k.held) * matrix.shape[1]
    return StagedExperts.project(self, x, matrix, bias, int(wrapped_rows(index, stride, 31)))
