"""Faults in what passes a step's results on: `LogProbabilities`, `Scatter` and pinned buffers."""

import math

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_indices import sweep_of
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.conformance_selftest.backends.samplers import Overlapping
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, held, holding, run
from tokenplane import Purpose, hookimpl, kernels

SCORES, SCATTER = "kernels/test_log_probabilities.py::", "kernels/test_scatter.py::"


def wrong_scores(test, **declared):
    return wrong(kernels.LogProbabilities, SCORES + test, **declared)


def wrong_scatter(test):
    return wrong(kernels.Scatter, test if "/" in test else SCATTER + test)


# LogProbabilities


@wrong_scores("test_a_real_vocabulary")
def leaves_the_smallest_weights_out_of_its_sum(k):
    x = held(k.x)
    run(k)
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    held(k.out)[:] -= np.log((weights * (weights > 1e-4)).sum(axis=1) / weights.sum(axis=1))[:, None]


@wrong_scores("test_awkward_shapes")
def lists_at_most_64_columns(k):
    run(k, wanted=held(k.wanted).clip(max=64))


@wrong_scores("test_dtypes_of_the_logits")
def rounds_its_result_to_the_dtype_of_the_logits(k):
    run(k)
    held(k.out)[:] = rounded(held(k.out), k.x.dtype)


@wrong_scores("test_each_row_wants_its_own_number_of_columns_or_is_skipped")
def gives_every_row_what_the_first_wants(k):
    run(k, wanted=np.full_like(held(k.wanted), held(k.wanted)[0]))


@wrong_scores("test_the_token_is_listed_again_if_it_is_among_the_largest")
def does_not_list_the_token_twice(k):
    run(k)
    for row, columns in zip(held(k.x), held(k.columns), strict=True):
        columns[1:] = [column for column in np.argsort(-row) if column != columns[0]][: len(columns) - 1]


@wrong_scores("test_ties_are_listed_by_column")
def lists_ties_from_the_last_column(k):
    last = k.x.shape[1] - 1
    run(k, x=held(k.x)[:, ::-1], tokens=last - held(k.tokens))
    held(k.columns)[:] = last - held(k.columns)


@wrong_scores("test_logits_far_from_zero_and_probabilities_that_underflow")
def takes_the_logarithm_of_a_probability(k):
    run(k)
    held(k.out)[:] = np.log(np.exp(held(k.out)))


@wrong_scores("test_a_token_that_is_no_column_gives_minus_one")
def checks_only_that_a_token_is_not_negative(k):
    run(k, tokens=held(k.tokens).clip(max=k.x.shape[1] - 1))


@wrong_scores("test_a_row_that_is_not_finite_gives_minus_one")
def scores_a_row_with_minus_infinity(k):
    run(k, x=held(k.x).clip(min=-1e30))


@wrong_scores("test_a_row_has_the_same_bits_in_batches_of_any_size", batch_invariant=True)
def rounds_its_scores_differently_in_a_large_batch(k):
    run(k)
    if k.out.shape[0] > 4:
        held(k.out)[:] = np.nextafter(held(k.out), 0)


@wrong(kernels.LogProbabilities, sweep_of("LogProbabilities-vocabulary"))
def lists_columns_in_16_bits(k):
    run(k)
    held(k.columns)[:] &= 0xFFFF


@caught_by(SCORES + "test_a_trace_after_a_draw_is_right_beside_padding_and_knows_nothing_of_the_edits")
class CapturesHowManyColumnsAreWanted(Plain):
    @hookimpl
    def capture_trace(self, step):
        draw, scores = step.kernels
        return [draw, attrs.evolve(scores, wanted=holding(scores.wanted, held(scores.wanted).copy()))]


# Scatter


def run_updates(k, indices=None, values=None):
    given = held(k.updates).T
    run(k, updates=np.column_stack([given[0] if indices is None else indices, given[1] if values is None else values]))


def unbounded(buffer):
    return attrs.evolve(buffer, spec=attrs.evolve(buffer.spec, bounds=None))


@wrong_scatter("test_only_the_named_elements_change")
def takes_at_most_1024_updates(k):
    run_updates(k, indices=np.where(np.arange(k.updates.shape[0]) < 1024, held(k.updates)[:, 0], -1))


@wrong_scatter("test_a_buffer_with_no_bounds_takes_every_bit_of_any_value")
def passes_values_through_float32(k):
    run_updates(k, values=held(k.updates)[:, 1].astype(np.float32).astype(np.int32))


@wrong_scatter("test_an_index_outside_the_buffer_is_skipped_and_later_updates_are_not")
def stops_at_the_first_padding(k):
    indices = held(k.updates)[:, 0]
    run_updates(k, indices=np.where(np.cumsum(indices == -1), -1, indices))


@wrong_scatter("test_an_index_outside_the_buffer_is_skipped_and_later_updates_are_not")
def clamps_an_index_to_the_buffer(k):
    run_updates(k, indices=held(k.updates)[:, 0].clip(max=math.prod(k.out.shape) - 1))


@wrong_scatter("test_a_value_outside_the_bounds_is_skipped")
def ignores_the_bounds(k):
    run(attrs.evolve(k, out=unbounded(k.out)))


@wrong_scatter("test_a_value_outside_the_bounds_is_skipped")
def takes_every_negative_value_for_padding(k):
    indices, values = held(k.updates).T
    run_updates(k, indices=np.where(values < 0, -1, indices))


@wrong_scatter("test_the_bounds_apply_to_what_the_source_holds_and_not_to_its_index")
def trusts_its_source(k):
    run(attrs.evolve(k, out=unbounded(k.out)))


@wrong_scatter("test_an_index_outside_the_source_is_skipped")
def clamps_an_index_to_the_source(k):
    run_updates(k, values=held(k.updates)[:, 1].clip(0, k.source.shape[0] - 1))


@wrong_scatter(sweep_of("Scatter_far-offset"))
def keeps_an_index_in_a_float(k):
    run_updates(k, indices=held(k.updates)[:, 0].astype(np.float32).astype(np.int32))


@caught_by(SCATTER + "test_a_trace_reads_its_updates_anew")
class CapturesItsUpdates(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [attrs.evolve(k, updates=holding(k.updates, held(k.updates).copy())) for k in step.kernels]


class MirrorsItsInputs(Plain):
    """Sound: it keeps what the host last wrote to each input. Each subclass forgets that `Scatter` can change one."""

    def __init__(self, index, options):
        super().__init__(index, options)
        self.mirrors = {}

    @hookimpl
    def write(self, buffer, data, start):
        super().write(buffer, data, start)
        if buffer.spec.purpose is Purpose.INPUT:
            self.mirrors.setdefault(buffer, held(buffer).copy())[start : start + len(data)] = data

    def mirrored(self, buffer):
        return holding(buffer, self.mirrors[buffer])


@caught_by(SCATTER + "test_the_host_may_write_before_and_after")
class SkipsAWriteThatItsMirrorHolds(MirrorsItsInputs):
    @hookimpl
    def write(self, buffer, data, start):
        if buffer not in self.mirrors or not np.array_equal(self.mirrors[buffer][start : start + len(data)], data):
            super().write(buffer, data, start)


@caught_by(SCATTER + "test_the_host_may_write_before_and_after[some_rows]")
class SendsAllOfItsMirrorForAnyRow(MirrorsItsInputs):
    @hookimpl
    def write(self, buffer, data, start):
        super().write(buffer, data, start)
        held(buffer)[:] = self.mirrors[buffer]


@caught_by(SCATTER + "test_a_write_to_another_input_keeps_what_was_stored")
class SendsAllItsInputsTogether(MirrorsItsInputs):
    @hookimpl
    def write(self, buffer, data, start):
        super().write(buffer, data, start)
        for other, mirror in self.mirrors.items():
            if not other.freed:
                held(other)[:] = mirror


@caught_by(SCATTER + "test_drawn_tokens_feed_the_next_embedding")
class EmbedsTheTokensOfItsMirror(MirrorsItsInputs):
    def compute(self, kernel):
        is_lookup = isinstance(kernel, kernels.Embedding)
        return super().compute(attrs.evolve(kernel, ids=self.mirrored(kernel.ids)) if is_lookup else kernel)


@caught_by(SCATTER + "test_attention_reads_a_page_table_that_only_scatter_has_filled")
class PlansAttentionFromItsMirror(MirrorsItsInputs):
    def compute(self, kernel):
        if isinstance(kernel, kernels.PagedAttention):
            table = holding(kernel.batch.table, self.mirrors[kernel.batch.table].clip(0))
            kernel = attrs.evolve(kernel, batch=attrs.evolve(kernel.batch, table=table))
        return super().compute(kernel)


# Pinned buffers


@caught_by("allocation/test_overlap.py")
class ReadsAPinnedBufferWithNoWait(Overlapping):
    def wait_for(self, work):
        pass


@caught_by("models/test_sampling.py")
class ReadsTheSourceOfAPinnedBuffer(Overlapping):
    """Right if each result is read before the next step is submitted."""

    def __init__(self, index, options):
        super().__init__(index, options)
        self.sources = {}

    @hookimpl
    def copy(self, source, target, source_start, target_start, count, stream):
        if target.spec.memory == "pinned":
            self.sources[target] = source
        return super().copy(source, target, source_start, target_start, count, stream)

    @hookimpl
    def read(self, buffer, start, stop):
        return super().read(self.sources.get(buffer, buffer), start, stop)


@caught_by("allocation/test_overlap.py")
class CopiesToAPinnedBufferOutOfOrder(Overlapping):
    """The copy is on a stream of its own, for which later work does not wait."""

    def wait_for(self, work):
        if work in self.queue:
            self.queue.remove(work)
            self.synchronize()
            work()
