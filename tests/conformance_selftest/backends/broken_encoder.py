"""Faults in attention with no cache, and in LayerNorm."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_indices import TiledWithoutWarmUp, sweep_of
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, Queued, held, holding, run
from tokenplane import hookimpl, kernels

ATTENTION, NORM = "kernels/test_packed_attention.py", "kernels/test_layer_norm.py"
EXACT_ROWS = f"{ATTENTION}::test_a_row_sees_exactly_its_rows_at_any_precision"


def wrong_attention(selector=ATTENTION, **options):
    return wrong(kernels.PackedAttention, selector, **options)


def wrong_norm(selector=NORM, **options):
    return wrong(kernels.LayerNorm, selector, **options)


def right_mask(k):
    """[rows, rows]: which rows each one sees. The padding is a sequence of its own."""
    rows = np.arange(k.out.shape[0])
    sequence = np.searchsorted(held(k.starts), rows, side="right")
    return (sequence[:, None] == sequence) & (np.tri(len(rows), dtype=bool) | (not k.causal))


def attend_to_all_rows(k, visible, *, finite_values=np.nan_to_num, subtracts_peak=True):
    """One product over the whole step, with a mask."""
    queries, keys, values = (
        held(buffer).astype(np.float32).reshape(len(visible), -1, k.head_size).swapaxes(0, 1)
        for buffer in (k.queries, k.keys, k.values)
    )
    keys, values = (array.repeat(len(queries) // len(keys), axis=0) for array in (keys, values))
    scores = np.where(visible, np.float32(k.scale) * queries @ keys.swapaxes(1, 2), -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True) if subtracts_peak else scores)
    weights /= weights.sum(axis=2, keepdims=True)
    held(k.out)[:] = (weights @ finite_values(values)).swapaxes(0, 1).reshape(k.out.shape)


class MasksOneProduct(Plain):
    """Sound. Several faults below are changes to its product."""

    def compute(self, kernel):
        if isinstance(kernel, kernels.PackedAttention):
            return attend_to_all_rows(kernel, right_mask(kernel))
        return super().compute(kernel)


@wrong_attention(base=TiledWithoutWarmUp)
def attends_across_sequences(k):
    run(k, starts=held(k.starts)[[0, -1]])


@wrong_attention(base=TiledWithoutWarmUp)
def is_always_causal(k):
    run(attrs.evolve(k, causal=True))


@wrong_attention(base=TiledWithoutWarmUp)
def is_never_causal(k):
    run(attrs.evolve(k, causal=False))


@wrong_attention(EXACT_ROWS, base=TiledWithoutWarmUp)
def sees_the_last_row_of_the_sequence_before(k):
    visible = right_mask(k)
    attend_to_all_rows(k, visible | np.pad(visible[:, 1:], ((0, 0), (0, 1))))


@wrong_attention(EXACT_ROWS, base=TiledWithoutWarmUp)
def misses_the_first_row_of_each_later_tile(k):
    rows = np.arange(k.out.shape[0])
    attend_to_all_rows(k, right_mask(k) & ((rows % 64 != 0) | (rows == 0)))


@wrong_attention(f"{ATTENTION}::test_packings")
def stops_at_the_first_empty_sequence(k):
    starts = held(k.starts)
    ends = np.append(np.flatnonzero(np.diff(starts) == 0), len(starts))
    run(k, starts=starts[: ends[0] + 1])


@wrong_attention(f"{ATTENTION}::test_live_rows_are_right_beside_padding_that_holds_nan")
def multiplies_the_padding_by_zero(k):
    attend_to_all_rows(k, right_mask(k), finite_values=lambda values: values)


@wrong_attention(f"{ATTENTION}::test_a_sequence_that_is_not_finite_spoils_no_other")
def multiplies_the_other_sequences_by_zero(k):
    is_live = np.arange(k.out.shape[0])[:, None] < held(k.starts)[-1]
    attend_to_all_rows(k, right_mask(k), finite_values=lambda values: np.where(is_live, values, 0))


@wrong_attention(f"{ATTENTION}::test_scores_that_overflow_a_plain_exponential")
def takes_the_exponential_of_a_raw_packed_score(k):
    attend_to_all_rows(k, right_mask(k), subtracts_peak=False)


@wrong_attention(base=TiledWithoutWarmUp)
def deals_packed_kv_heads_out_in_turn(k):
    group = k.queries.shape[1] // k.keys.shape[1]
    keys, values = (np.tile(held(buffer), group) for buffer in (k.keys, k.values))
    run(attrs.evolve(k, keys=holding(k.queries, keys), values=holding(k.queries, values)))


@wrong_attention(base=TiledWithoutWarmUp)
def scales_by_the_padded_head_size(k):
    run(attrs.evolve(k, scale=(32 * np.ceil(k.head_size / 32)).item() ** -0.5))


@wrong_attention()
def rounds_packed_keys_to_float16(k):
    run(k, keys=rounded(held(k.keys), "float16"))


@wrong_attention(f"{ATTENTION}::test_a_sequence_has_the_same_bits_wherever_it_is_packed", batch_invariant=True)
def sums_a_sequence_in_the_steps_tiles(k):
    attend_to_all_rows(k, right_mask(k))


@wrong_attention(sweep_of("PackedAttention-length"), base=Queued)
def attends_to_at_most_512_rows(k):
    run(k, starts=np.unique([*held(k.starts), *range(held(k.starts)[-2], held(k.starts)[-1], 512)]))


@wrong_attention(sweep_of("PackedAttention-sequences"), base=Queued)
def packs_at_most_256_sequences(k):
    run(k, starts=held(k.starts)[:257])


@caught_by(f"{ATTENTION}::test_one_trace_serves_every_packing")
class KeepsTheStartsOfItsCapture(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [attrs.evolve(k, starts=holding(k.starts, held(k.starts).copy())) for k in step.kernels]


@caught_by(f"{ATTENTION}::test_rotary_tables_that_change_with_each_step")
class KeepsTheRotaryTablesOfItsCapture(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [self._with_frozen_tables(k) if isinstance(k, kernels.Rope) else k for k in step.kernels]

    def _with_frozen_tables(self, k):
        return attrs.evolve(k, cos=holding(k.cos, held(k.cos).copy()), sin=holding(k.sin, held(k.sin).copy()))


def normalize(k, mean, variance):
    normed = (held(k.x).astype(np.float32) - mean) / np.sqrt(variance + np.float32(k.eps))
    held(k.out)[:] = normed * held(k.weight) + (0 if k.bias is None else held(k.bias))


def row_means(values):
    return values.astype(np.float32).mean(axis=1, keepdims=True)


def row_variances(k):
    return held(k.x).astype(np.float32).var(axis=1, keepdims=True)


@wrong_norm(base=TiledWithoutWarmUp)
def keeps_the_mean(k):
    normalize(k, 0, row_variances(k))


@wrong_norm(base=TiledWithoutWarmUp)
def drops_the_bias_of_a_layer_norm(k):
    run(attrs.evolve(k, bias=None))


@wrong_norm(base=Queued)
def takes_the_variance_of_a_sample(k):
    width = k.x.shape[1]
    normalize(k, row_means(held(k.x)), row_variances(k) * width / max(1, width - 1))


@wrong_norm(f"{NORM}::test_a_mean_far_above_the_spread")
def subtracts_the_squared_mean_from_the_mean_square(k):
    mean = row_means(held(k.x))
    normalize(k, mean, row_means(held(k.x) ** 2) - mean**2)


@wrong_norm(f"{NORM}::test_a_mean_far_above_the_spread", base=Queued)
def counts_the_padding_of_a_row_in_its_variance(k):
    mean, width = row_means(held(k.x)), k.x.shape[1]
    normalize(k, mean, row_variances(k) + -width % 8 * mean**2 / width)


@wrong_norm(f"{NORM}::test_eps_is_added_to_the_variance", base=TiledWithoutWarmUp)
def adds_eps_to_the_deviation(k):
    normalize(attrs.evolve(k, eps=0.0), row_means(held(k.x)), (np.sqrt(row_variances(k)) + k.eps) ** 2)


@wrong_norm(sweep_of("LayerNorm-width"), base=Queued)
def takes_the_variance_of_8192_columns(k):
    mean = row_means(held(k.x))
    normalize(k, mean, row_means((held(k.x)[:, :8192] - mean) ** 2))


@wrong_norm("models/test_encoders.py")
def keeps_the_first_norms_weight_for_every_layer(k):
    run(k, weight=vars(k.x.device.backend).setdefault("packed", held(k.weight)))


@wrong_attention("models/test_encoders.py", base=TiledWithoutWarmUp)
def keeps_the_first_packing_of_each_size_behind_low_precision(k):
    run(k, starts=vars(k.starts.handle).setdefault("packed", held(k.starts).copy()))
