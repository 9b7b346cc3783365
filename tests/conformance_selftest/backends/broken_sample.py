"""Faults in `Sample`. Each replaces one stage of a sound sampler, and one named test must catch it."""

import numpy as np

from tests.conformance_selftest.backends.broken_indices import sweep_of
from tests.conformance_selftest.backends.registry import caught_by
from tests.conformance_selftest.backends.samplers import LARGEST, Float32Row, Float32Sampler
from tests.support.low_precision import rounded
from tests.support.sound_backends import held, holding
from tokenplane import DTYPES, hookimpl, kernels

SOUND = Float32Row


def selector(test):
    return test if "/" in test else f"kernels/test_sample.py::{test}"


def replaces(stage, test):
    """Makes a backend whose sampler has this function as that stage."""

    def make(function):
        members = {"row_kind": type("Row", (SOUND,), {stage: function})}
        return caught_by(selector(test))(type(function.__name__, (Float32Sampler,), members))

    return make


# The draw


@replaces("draw", "test_a_real_vocabulary")
def draws_among_its_first_256_candidates(row, x, columns):
    return SOUND.draw(row, x, np.sort(columns[row.ranked(x[columns])[:256]]))


@replaces("draw", "test_awkward_widths")
def skips_the_columns_after_its_last_whole_vector(row, x, columns):
    whole = columns[columns < len(x) // 8 * 8]
    return SOUND.draw(row, x, whole if len(whole) else columns)


@replaces("edited", "test_dtypes_of_the_logits")
def reads_float16_as_bfloat16(row, x):
    given = held(row.k.x)[row.row]
    return SOUND.edited(row, given.view(DTYPES["bfloat16"]).astype(np.float32) if given.itemsize == 2 else x)


@replaces("weights", "test_each_row_has_its_own_temperature_from_the_whole_range")
def gives_every_row_the_first_temperature(row, x):
    return np.exp((x - x[0]) / held(row.k.settings)[0, 0])


@replaces("weights", "test_logits_far_from_zero_and_far_apart")
def does_not_subtract_the_largest_logit(row, x):
    return np.exp((x / row.temperature).clip(-80, 80))


@replaces("key", "test_every_bit_of_the_key_and_the_counter_counts")
def extends_the_sign_of_the_low_word_of_a_key(row):
    low, high = held(row.k.keys)[row.row].tolist()
    return (high << 32 | low) % 2**64


@replaces("counter", "test_every_bit_of_the_key_and_the_counter_counts")
def keeps_its_counter_in_a_float(row):
    return int(np.float32(SOUND.counter(row)))


@replaces("draw", "test_the_lowest_and_the_highest_draw_give_a_column_that_is_kept")
def takes_the_lightest_column_if_its_draw_rounds_to_one(row, x, columns):
    if row.temperature and np.float32(row.u()) == 1:
        return columns[row.ranked(x[columns])[-1]]
    return SOUND.draw(row, x, columns)


@replaces("weights", "test_a_draw_reaches_far_into_a_long_tail")
def keeps_its_weights_in_20_bits_of_fixed_point(row, x):
    return np.floor(SOUND.weights(row, x) * 2**20) / 2**20


@replaces("chosen", "test_a_running_sum_that_only_equals_the_draw_does_not_pass_it")
def stops_where_the_sum_equals_the_draw(row, sums):
    return np.searchsorted(sums, np.float32(row.u()) * sums[-1])


@replaces("ranked", "test_ties_are_ranked_by_column")
def ranks_ties_from_the_last_column(row, x):
    return np.argsort(x, kind="stable")[::-1]


@replaces("ranked", "test_ties_are_ranked_by_column")
def ranks_zero_above_minus_zero(row, x):
    return np.lexsort((np.signbit(x), -x))


@replaces("ranked", "test_logits_that_differ_in_their_last_bit_do_not_tie")
def ranks_by_the_first_31_bits(row, x):
    return SOUND.ranked(row, (x.view(np.uint32) & 0xFFFFFFFE).view(np.float32))


# The cuts


@replaces("kept", "test_top_k")
def keeps_one_more_than_top_k(row, weights):
    row.top_k += bool(row.top_k)
    return SOUND.kept(row, weights)


@replaces("top_p_keeps", "test_top_p")
def drops_the_column_that_reaches_top_p(row, weights):
    return max(1, SOUND.top_p_keeps(row, weights) - 1)


@replaces("min_p_keeps", "test_min_p")
def compares_min_p_with_a_probability(row, weights):
    return max(1, SOUND.min_p_keeps(row, weights / weights.sum()))


@replaces("kept", "test_top_p_follows_top_k_and_min_p_follows_both")
def takes_top_p_of_the_whole_row(row, weights):
    return min(row.top_k or len(weights), row.top_p_keeps(weights), row.min_p_keeps(weights))


@replaces("kept", "test_top_p_follows_top_k_and_min_p_follows_both")
def cuts_by_min_p_first(row, weights):
    return SOUND.kept(row, weights[: row.min_p_keeps(weights)])


@replaces("top_p_keeps", "test_a_cut_that_is_met_exactly")
def goes_on_until_top_p_is_passed(row, weights):
    sums = row.sums(weights)
    return 1 + np.searchsorted(sums, row.top_p * sums[-1], side="right")


@replaces("min_p_keeps", "test_a_cut_that_is_met_exactly")
def drops_a_weight_that_equals_min_p(row, weights):
    return max(1, np.count_nonzero(weights > row.min_p))


# The edits


@replaces("scaled", "test_each_penalty[repetition]")
def divides_negative_logits_too(row, x):
    return np.where(row.is_held(), x / row.repetition, x)


@replaces("is_held", "test_each_penalty[repetition]")
def leaves_the_prompt_out_of_the_repetition_penalty(row):
    return row.times() > 0


@replaces("subtracted", "test_each_penalty[presence]")
def gives_the_prompt_a_presence_penalty(row, x):
    return x - (row.is_held() * row.presence + row.times() * row.frequency).astype(np.float32)


@replaces("times", "test_each_penalty[frequency]")
def counts_the_prompt_as_an_output(row):
    return SOUND.times(row) + (row.counts & 1)


@replaces("times", "test_a_column_that_an_output_holds_very_often")
def keeps_a_count_in_16_bits(row):
    return SOUND.times(row) & 0xFFFF


@replaces("biased", "test_biases")
def adds_the_bias_after_the_temperature(row, x):
    return x if row.bias is None else x + row.bias * (row.temperature or 1)


@replaces("edited", "test_the_edits_come_in_their_order_and_before_the_cuts")
def adds_the_bias_first(row, x):
    return row.subtracted(row.scaled(row.biased(x)))


@replaces("edited", "test_the_edits_come_in_their_order_and_before_the_cuts")
def subtracts_before_it_scales(row, x):
    return row.biased(row.scaled(row.subtracted(x)))


@replaces("edited", "test_the_edits_keep_the_precision_of_float32")
def edits_in_the_dtype_of_the_logits(row, x):
    return rounded(SOUND.edited(row, x), row.k.x.dtype)


@replaces("draw", "test_an_edit_that_makes_a_tie_leaves_the_order_to_the_columns")
def breaks_ties_by_the_logits_before_the_edits(row, x, columns):
    return SOUND.draw(row, x, columns[row.ranked(held(row.k.x)[row.row, columns])])


@replaces("is_finite", "test_an_edit_that_overflows_is_clamped")
def takes_an_overflow_for_an_infinite_logit(row, x):
    return np.isfinite(row.biased(x)).all()


@replaces("draw", "test_an_edit_that_overflows_is_clamped")
def gives_a_forbidden_column_the_lowest_finite_value(row, x, columns):
    every = np.arange(len(x))
    return SOUND.draw(row, np.where(np.isin(every, columns), x, -LARGEST), every)


@replaces("allowed", "test_masks")
def forbids_the_last_bit_of_each_word(row, width):
    columns = SOUND.allowed(row, width)
    return columns[columns % 32 < 31]


@replaces("draw", "test_a_forbidden_column_is_never_drawn_however_few_are_left")
def subtracts_ten_thousand_from_a_forbidden_column(row, x, columns):
    every = np.arange(len(x))
    return SOUND.draw(row, np.where(np.isin(every, columns), x, x - 10_000), every)


@replaces("allowed", "test_a_mask_that_allows_nothing_gives_minus_one_and_counts_nothing")
def gives_column_zero_for_an_empty_mask(row, width):
    columns = SOUND.allowed(row, width)
    return columns if len(columns) else np.zeros(1, int)


@replaces("table_row", "test_a_row_may_leave_out_any_table_and_rows_may_share_biases_and_masks")
def reads_row_zero_of_a_table_for_minus_one(row, table, rows):
    own = SOUND.table_row(row, table, rows)
    return held(table)[0].copy() if own is None else own


# The counts


@replaces("count", "test_each_draw_is_counted_and_penalised_in_the_next_launch")
def counts_a_column_only_once(row, token):
    row.counts[token] |= 2


@replaces("count", "test_each_draw_is_counted_and_penalised_in_the_next_launch")
def does_not_count_a_greedy_row(row, token):
    if row.temperature:
        SOUND.count(row, token)


@replaces("count", "test_a_draw_is_counted_even_with_neutral_penalties")
def counts_only_under_a_penalty(row, token):
    if (row.repetition, row.presence, row.frequency) != (1, 0, 0):
        SOUND.count(row, token)


@replaces("count", "test_recent_columns_are_penalised_and_nothing_is_counted")
def counts_a_row_that_has_recent_columns(row, token):
    if row.counts is not None:
        row.counts[token] += 2


@replaces("recent", "test_recent_columns_are_penalised_and_nothing_is_counted")
def counts_a_repeated_recent_column_once(row):
    return np.unique(SOUND.recent(row))


@replaces("recent", "test_recent_columns_are_penalised_and_nothing_is_counted")
def stops_at_the_first_gap_in_recent(row):
    columns = held(row.k.recent)[row.row]
    return columns[np.cumsum(columns < 0) == 0]


@replaces("is_held", "test_recent_columns_are_penalised_and_nothing_is_counted")
def leaves_recent_out_of_the_repetition_penalty(row):
    return row.counts > 0


@replaces("count", "models/test_sampling.py")
def counts_nothing_under_the_engine(row, token):
    if not row.k.label:
        SOUND.count(row, token)


# Other rows


@replaces("is_finite", "test_a_row_that_is_not_finite_gives_minus_one_and_counts_nothing")
def accepts_minus_infinity(row, x):
    return np.isfinite(x.max())


@replaces("is_finite", "test_a_row_that_is_not_finite_gives_minus_one_and_counts_nothing")
def overlooks_a_nan_in_a_forbidden_column(row, x):
    return np.isfinite(x[row.allowed(len(x))]).all()


@replaces("count", "test_a_row_that_is_not_finite_gives_minus_one_and_counts_nothing")
def counts_minus_one_as_a_column(row, token):
    SOUND.count(row, token % row.k.x.shape[1])


@replaces("edited", "test_biases")
def edits_the_logits_in_place(row, x):
    edited = held(row.k.x)[row.row] = SOUND.edited(row, x)
    return edited


@replaces("sums", "test_a_draw_is_the_same_in_any_row_of_any_batch")
def rounds_its_sums_differently_in_a_large_batch(row, weights):
    """Either way is right by itself."""
    return np.cumsum(weights, dtype=np.float64 if row.k.out.shape[0] > 8 else np.float32)


@caught_by(selector("test_padding_rows_may_hold_anything_and_count_nothing"))
class CountsItsPaddingRows(Float32Sampler):
    def rows(self, kernel):
        return np.flatnonzero(held(kernel.counters) >= 0)


@caught_by(selector("test_a_trace_reads_every_buffer_anew_and_counts_once_for_each_replay"))
class CapturesItsSettings(Float32Sampler):
    @hookimpl
    def capture_trace(self, step):
        (k,) = step.kernels
        frozen = holding(k.settings, held(k.settings).copy())
        return [k.with_buffers(lambda buffer: frozen if buffer is k.settings else buffer)]


@caught_by(selector("test_a_capture_counts_nothing"))
class WarmsUpAndRestoresOnlyItsOutput(Float32Sampler):
    @hookimpl
    def capture_trace(self, step):
        (k,) = step.kernels
        before = held(k.out).copy()
        self.launch(k)
        held(k.out)[:] = before
        return [k]


@caught_by(selector("test_launches_with_no_wait_between_them_each_see_their_own_settings"))
class SamplesOnlyWhenItIsRead(Float32Sampler):
    def __init__(self, index, options):
        super().__init__(index, options)
        self.waiting = []

    @hookimpl
    def launch(self, kernel):
        if isinstance(kernel, kernels.Sample):
            self.waiting.append(kernel)

    @hookimpl
    def read(self, buffer, start, stop):
        while self.waiting:
            super().launch(self.waiting.pop(0))
        return super().read(buffer, start, stop)


# Real sizes


@replaces("draw", sweep_of("Sample-vocabulary"))
def keeps_a_column_in_16_bits(row, x, columns):
    return SOUND.draw(row, x, columns[columns < 2**16])


@replaces("kept", sweep_of("Sample-top_k"))
def keeps_at_most_512_under_top_k(row, weights):
    row.top_k = min(row.top_k, 512)
    return SOUND.kept(row, weights)


@replaces("table_row", sweep_of("Sample-offset"))
def finds_a_row_of_a_table_by_a_31_bit_offset(row, table, rows):
    return held(table)[int(held(rows)[row.row]) * table.shape[1] % 2**31 // table.shape[1]]
