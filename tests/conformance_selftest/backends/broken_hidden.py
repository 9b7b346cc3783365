"""Faults at size that a wide tolerance, a usual setting or tidy contents would hide."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_indices import (
    TiledWithoutWarmUp,
    is_decode,
    row_bytes,
    sweep_of,
    through_float,
    wrapped_rows,
)
from tests.conformance_selftest.backends.broken_paged import spans, with_batch
from tests.conformance_selftest.backends.broken_sizes import run_without_writing, seeing_at_most
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.sound_backends import Plain, Queued, held, run
from tokenplane import hookimpl, kernels

# Where sums are in bfloat16


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-context"), base=TiledWithoutWarmUp)
def attends_to_at_most_8192_positions(k):
    run(seeing_at_most(k, 8192))


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_prefill-window"), base=TiledWithoutWarmUp)
def widens_a_long_window_by_one_in_bfloat16(k):
    if k.window and k.window >= 4096:
        k = attrs.evolve(k, window=k.window + 1)
    run(k)


@wrong(kernels.Linear, sweep_of("Linear-inputs"), base=TiledWithoutWarmUp)
def drops_the_last_partial_tile_of_a_long_sum(k):
    x, inputs = held(k.x).copy(), k.x.shape[1]
    if inputs > 8192:
        x[:, inputs - inputs % 256 :] = 0
    run(k, x=x)


@wrong(kernels.RmsNorm, sweep_of("RmsNorm-width"), base=TiledWithoutWarmUp)
def takes_the_mean_of_the_first_8192_columns(k):
    x = held(k.x).astype(np.float32).reshape(-1, k.weight.shape[0])
    mean = (x[:, :8192] ** 2).mean(axis=1, keepdims=True)
    normed = x / np.sqrt(mean + k.eps) * held(k.weight).astype(np.float32)
    held(k.out)[:] = normed.reshape(k.out.shape)


# Indices that pass through a float, which holds each power of two exactly


@wrong(kernels.KVWrite, sweep_of("KVWrite_decode-blocks"), base=TiledWithoutWarmUp)
def passes_block_ids_through_bfloat16(k):
    run(with_batch(k, table=through_float(held(k.batch.table), "bfloat16", k.key_cache.shape[0])))


@wrong(kernels.GatedDelta, sweep_of("GatedDelta_decode-slots"))
def passes_state_slots_through_bfloat16(k):
    run(with_batch(k, slots=through_float(held(k.batch.slots), "bfloat16", k.state.shape[0])))


@caught_by(sweep_of("input-rows", "buffers"))
class PassesIntegersThroughFloat32(Plain):
    @hookimpl
    def write(self, buffer, data, start):
        if buffer.dtype == "int32":
            data = data.astype(np.float32).astype(np.int32)
        super().write(buffer, data, start)


# A long chunk that continues a sequence


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_prefill-chunk"), base=Queued)
def aligns_the_causal_mask_of_a_long_chunk_to_position_0(k):
    positions = held(k.batch.positions).copy()
    for _, rows, first in spans(k):
        if rows.stop - rows.start > 512:
            positions[rows] -= first
    run(with_batch(k, positions=positions))


@wrong(kernels.KVWrite, sweep_of("KVWrite_prefill-chunk"), base=Queued)
def assumes_that_a_long_chunk_starts_a_block(k):
    positions = held(k.batch.positions).copy()
    for _, rows, first in spans(k):
        if rows.stop - rows.start > 512:
            positions[rows] -= first % k.key_cache.shape[2]
    run(with_batch(k, positions=positions))


@wrong(kernels.GatedDelta, sweep_of("GatedDelta_prefill-chunk"))
def starts_a_long_chunk_from_an_empty_state(k):
    for slot, rows, _ in k.batch.spans(held(k.batch.positions), held(k.batch.starts), held(k.batch.slots)):
        if rows.stop - rows.start > 256:
            held(k.state)[slot] = 0
    run(k)


# A second dtype, format or setting


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-context"), base=Queued)
def cuts_the_context_of_a_bfloat16_cache(k):
    if k.key_cache.dtype == "bfloat16":
        k = seeing_at_most(k, 8192)
    run(k)


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-context"), base=Queued)
def cuts_the_context_of_heads_of_128(k):
    if k.key_cache.shape[3] == 128:
        k = seeing_at_most(k, 8192)
    run(k)


@wrong(kernels.Linear, sweep_of("Linear_int4-outputs"), "int4", base=Queued)
def caps_the_outputs_of_its_second_int4_format(k):
    if k.weight.spec.quantization.group_size == 16:
        run_without_writing(k, np.s_[:, 16384:])
    else:
        run(k)


@wrong(kernels.Activation, sweep_of("Activation-width"))
def caps_the_width_of_gelu_tanh(k):
    if k.function == "gelu_tanh":
        run_without_writing(k, np.s_[:, 16384:])
    else:
        run(k)


@wrong(kernels.RmsNorm, sweep_of("RmsNorm-width"))
def rereads_its_own_output_in_a_wide_norm_in_place(k):
    run(k)
    if k.out is k.x and k.weight.shape[0] > 8192:
        run_without_writing(k, np.s_[:, :8192])


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-head_size"), base=Queued)
def scales_heads_of_192_as_if_padded_to_256(k):
    if k.key_cache.shape[3] == 192:
        k = attrs.evolve(k, scale=k.scale * (192 / 256) ** 0.5)
    run(k)


@caught_by(sweep_of("lora_pages-offset", "buffers"))
class CopiesOnAStreamToSigned32BitOffsets(Queued):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count, stream):
        if stream is not None:
            target_start = int(wrapped_rows(target_start, row_bytes(target), 31))
        return super().copy(source, target, source_start, target_start, count, stream)


# Idle rows, NaN and moves that depend on each other


@wrong(kernels.KVWrite, sweep_of("KVWrite_decode-sequences"), base=Queued)
def lets_idle_rows_of_a_large_batch_write_block_0(k):
    if is_decode(k) and k.keys.shape[0] > 128:
        for row in np.flatnonzero(held(k.batch.positions) < 0):
            held(k.key_cache)[0, :, 0] = held(k.keys)[row].reshape(k.key_cache.shape[1], -1)
    run(k)


@wrong(kernels.Argmax, sweep_of("Argmax-vocabulary"))
def looks_for_nan_only_in_the_first_65536_columns(k):
    x = held(k.x).copy()
    rest = x[:, 65536:]
    rest[~np.isfinite(rest)] = -1e30
    run(k, x=x)


@wrong(kernels.KVMove, sweep_of("KVMove-moves"))
def makes_over_128_moves_all_at_once(k):
    count, size = int(held(k.live)[0]), k.key_cache.shape[2]
    if count <= 128:
        run(k)
        return
    sources, targets = held(k.sources)[:count], held(k.targets)[:count]
    for cache in (held(k.key_cache), held(k.value_cache)):
        cache[targets // size, :, targets % size] = cache[sources // size, :, sources % size]
