"""Faults that need several dimensions to be large together, as they are in a step of a real model."""

import numpy as np

from tests.conformance_selftest.backends.broken_indices import is_decode, row_bytes, sweep_of, wrapped_rows
from tests.conformance_selftest.backends.broken_sizes import run_without_writing, seeing_at_most
from tests.conformance_selftest.backends.registry import wrong
from tests.support.sound_backends import Queued, held, run
from tokenplane import kernels


def real_step_of(subject):
    return f"envelope/test_real_steps.py::test_several_dimensions_at_once[{subject}]"


@wrong(kernels.RmsNorm, real_step_of("RmsNorm"), base=Queued)
def norms_at_most_65535_heads_in_all(k):
    heads = k.x.shape[1] // k.weight.shape[0]
    run_without_writing(k, np.s_[65535 // heads :])


@wrong(kernels.Multiply, real_step_of("Multiply"))
def launches_at_most_65535_blocks_of_256_threads(k):
    run_without_writing(k, np.s_[65535 * 256 // k.x.shape[1] :])


@wrong(kernels.Argmax, real_step_of("Argmax"))
def finds_rows_of_logits_at_24_bit_offsets(k):
    rows, vocabulary = k.x.shape
    run(k, x=held(k.x)[wrapped_rows(np.arange(rows), vocabulary, 24)])


@wrong(kernels.PagedAttention, real_step_of("PagedAttention_decode"), base=Queued)
def shares_2048_splits_among_its_sequences(k):
    if is_decode(k):
        splits = max(1, 2048 // k.batch.table.shape[0])
        k = seeing_at_most(k, splits * 512)
    run(k)


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-group"))
def gives_query_heads_past_8_the_first_kv_head(k):
    _, kv_heads, _, head_size = k.key_cache.shape
    run(k)
    out = held(k.out).reshape(k.out.shape[0], kv_heads, -1, head_size)
    out[:, 1:, 8:] = out[:, :1, 8:]


@wrong(kernels.Linear, real_step_of("Linear"))
def drops_the_last_rows_in_its_variant_for_large_products(k):
    rows = k.x.shape[0]
    if rows >= 512 and min(k.weight.shape) >= 1024:
        run_without_writing(k, np.s_[rows - rows % 128 :])
    else:
        run(k)


@wrong(kernels.Lora, real_step_of("Lora"))
def applies_at_most_32_adapters_in_a_step(k):
    choices = held(k.choices)
    applied = np.unique(choices[choices >= 0])[:32]
    run(k, choices=np.where(np.isin(choices, applied), choices, -1))


@wrong(kernels.TopK, real_step_of("TopK"))
def keeps_32_candidates_from_each_split_of_a_large_vocabulary(k):
    run(k)
    x, count = held(k.x).astype(np.float32), k.out.shape[1]
    if x.shape[1] <= 32768:
        return
    for start in range(0, x.shape[1], 4096):
        split = x[:, start : start + 4096]
        losers = np.argsort(-split, axis=1, kind="stable")[:, 32:]
        np.put_along_axis(split, losers, -np.inf, axis=1)
    columns = np.argsort(-x, axis=1, kind="stable")[:, :count]
    held(k.out)[:] = np.where(held(k.out) < 0, -1, columns)


@wrong(kernels.Linear, sweep_of("Linear_prefill-offset"))
def finds_weights_at_signed_32_bit_offsets_in_prefill(k):
    run(k)
    if k.x.shape[0] > 8:
        outputs = wrapped_rows(np.arange(k.out.shape[1]), row_bytes(k.weight), 31)
        held(k.out)[:] = held(k.out)[:, outputs]
