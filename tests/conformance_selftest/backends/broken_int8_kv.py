"""Faults in the int8 KV cache."""

from unittest import mock

import numpy as np

from tests.conformance_selftest.backends.broken_indices import sweep_of
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.sound_backends import Plain, held, run
from tokenplane import DTYPES, hookimpl, kernels, quantize_kv
from tokenplane_reference import int8_cache

TESTS = "kernels/test_int8_kv.py"
WRITES = f"{TESTS}::test_each_live_row_is_rounded_into_its_slot"
ODD_WRITES = f"{TESTS}::test_zeros_extremes_and_what_is_not_finite"


def write_with(k, quantize):
    with mock.patch.object(int8_cache, "quantize_kv", quantize):
        run(k)


def with_scales(vectors, scales, to_integers=np.rint):
    scales = scales.astype(DTYPES["bfloat16"])
    return to_integers(vectors / scales.astype(np.float32)[..., None]).astype(np.int8), scales


@wrong(kernels.KVWrite, WRITES, "int8_kv")
def rounds_the_cache_towards_zero(k):
    write_with(k, lambda vectors: with_scales(vectors, quantize_kv(vectors)[1], np.trunc))


@wrong(kernels.KVWrite, WRITES, "int8_kv")
def has_one_scale_for_all_heads_of_a_token(k):
    def quantize(vectors):
        _, scales = quantize_kv(vectors)
        return with_scales(vectors, np.broadcast_to(scales.max(axis=-1, keepdims=True), scales.shape))

    write_with(k, quantize)


@wrong(kernels.KVWrite, WRITES, "int8_kv")
def divides_by_the_scale_before_it_is_rounded(k):
    def quantize(vectors):
        return np.rint(127 * vectors / np.abs(vectors).max(axis=-1, keepdims=True)), quantize_kv(vectors)[1]

    write_with(k, quantize)


@wrong(kernels.KVWrite, ODD_WRITES, "int8_kv")
def loses_a_nan_in_its_maximum(k):
    write_with(k, lambda vectors: quantize_kv(np.where(np.isnan(vectors), 0, vectors)))


@wrong(kernels.KVWrite, ODD_WRITES, "int8_kv")
def gives_a_head_of_zeros_a_scale_of_nan(k):
    write_with(k, lambda vectors: quantize_kv(np.where(vectors.any(axis=-1, keepdims=True), vectors, np.nan)))


@wrong(kernels.KVMove, f"{TESTS}::test_moves_take_the_scales_along", "int8_kv")
def moves_the_integers_and_not_the_scales(k):
    before = held(k.value_cache).scales.copy()
    run(k)
    held(k.value_cache).scales[:] = before


@wrong(kernels.PagedAttention, f"{TESTS}::test_attention_over_scattered_pages", "int8_kv")
def multiplies_the_values_by_the_scales_of_the_keys(k):
    run(k, value_cache=held(k.value_cache).integers * held(k.key_cache).scales.astype(np.float32)[..., None])


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_int8_kv_decode-head_size"), "int8_kv")
def widens_only_128_columns_of_a_value(k):
    values = held(k.value_cache)[:]
    values[..., 128:] = 0
    run(k, value_cache=values)


@caught_by(f"{TESTS}::test_blocks_are_read_written_back_and_copied_with_nothing_lost")
class CopiesBlocksWithoutTheirScales(Plain):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        held(target).integers[target_start:][:count] = held(source).integers[source_start:][:count]
        return True
