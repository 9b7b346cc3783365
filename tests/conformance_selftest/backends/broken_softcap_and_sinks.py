"""Faults in attention's cap and sinks. Most hide behind the lowest precision that a backend can declare."""

from unittest import mock

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_indices import TiledWithoutWarmUp, is_decode, sweep_of
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.sound_backends import Plain, Queued, held, holding, run
from tokenplane import hookimpl, kernels
from tokenplane_reference import kernels as reference

TESTS = "kernels/test_softcap_and_sinks.py"


def wrong_attention(feature, selector=TESTS, base=TiledWithoutWarmUp):
    return wrong(kernels.PagedAttention, selector, feature, base)


def sinks(k):
    return held(k.sinks).astype(np.float32)


@wrong_attention("softcap")
def caps_no_score_in_decode(k):
    run(attrs.evolve(k, softcap=None) if is_decode(k) else k)


@wrong_attention("softcap")
def caps_the_scores_before_it_scales_them(k):
    run(attrs.evolve(k, softcap=k.softcap * k.scale))


@wrong_attention("softcap", f"{TESTS}::test_a_window_at_any_precision")
def caps_the_scores_after_it_hides_them(k):
    attention_weights = reference._attention_weights

    def weights(k, scores, visible):
        return attention_weights(k, np.where(visible, scores, -np.inf), True)

    with mock.patch.object(reference, "_attention_weights", weights):
        run(k)


@wrong_attention("softcap", f"{TESTS}::test_a_mask")
def has_no_mask_in_its_capped_variant(k):
    run(attrs.evolve(k, mask=None))


@wrong_attention("sinks")
def has_no_cap_in_its_variant_with_sinks(k):
    run(attrs.evolve(k, softcap=None))


@wrong_attention("sinks")
def scales_the_sinks(k):
    run(k, sinks=sinks(k) * k.scale)


@wrong_attention("sinks")
def caps_the_sinks(k):
    run(k, sinks=np.tanh(sinks(k) / k.softcap) * k.softcap if k.softcap else sinks(k))


@wrong_attention("sinks")
def has_one_sink_for_each_kv_head(k):
    kv_heads = k.key_cache.shape[1]
    run(k, sinks=sinks(k)[:kv_heads].repeat(k.sinks.shape[0] // kv_heads))


@wrong_attention("sinks", f"{TESTS}::test_long_sequences")
def counts_the_sink_in_each_split_of_512_positions(k):
    run(k, sinks=sinks(k) + np.log(held(k.batch.positions).max() // 512 + 1))


@wrong_attention("sinks", f"{TESTS}::test_sinks_that_overflow_a_plain_exponential", Queued)
def keeps_a_sink_low_enough_for_a_plain_exponential(k):
    run(k, sinks=sinks(k).clip(-88, 88))


@wrong_attention("sinks", sweep_of("PagedAttention_sinks_decode-group"), Queued)
def has_room_for_64_sinks(k):
    run(k, sinks=np.where(np.arange(k.sinks.shape[0]) < 64, sinks(k), -np.inf))


@caught_by(f"{TESTS}::test_a_trace_reads_the_present_sinks")
class FreezesTheSinksInATrace(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [attrs.evolve(k, sinks=holding(k.sinks, sinks(k))) for k in step.kernels]
