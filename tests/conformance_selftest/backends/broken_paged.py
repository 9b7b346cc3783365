"""Faults in the kernels over pages."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.registry import wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Tiled, fill_last_pages, held, holding, run
from tokenplane import PageTableUse, kernels

WRITE, ATTENTION, TREE = "kernels/test_kv_write.py", "kernels/test_attention.py", "kernels/test_tree.py"


def with_batch(k, **contents):
    changed = {name: holding(getattr(k.batch, name), data) for name, data in contents.items()}
    return attrs.evolve(k, batch=attrs.evolve(k.batch, **changed))


def spans(k):
    return k.batch.spans(held(k.batch.positions), held(k.batch.starts))


def without_the_newest_page(k):
    positions = held(k.batch.positions)
    at_edge = (positions > 0) & (positions % k.key_cache.shape[2] == 0) & (k.batch.use is PageTableUse.DECODE)
    return with_batch(k, positions=positions - at_edge)


@wrong(kernels.KVWrite, WRITE)
def lets_a_padding_row_write_block_0(k):
    for row in np.flatnonzero(held(k.batch.positions) < 0)[:1]:
        held(k.key_cache)[0, :, 0] = held(k.keys)[row].reshape(k.key_cache.shape[1], -1)
    run(k)


@wrong(kernels.KVWrite, WRITE)
def lets_position_minus_1_wrap_to_the_last_slot(k):
    if (held(k.batch.positions) < 0).any():
        held(k.value_cache)[-1, :, -1] = 0
    run(k)


@wrong(kernels.KVWrite, WRITE)
def writes_a_pages_first_token_into_the_page_before(k):
    table, size = held(k.batch.table).copy(), k.key_cache.shape[2]
    for sequence, _, first in spans(k) if k.batch.use is PageTableUse.DECODE else ():
        table[sequence, first // size] = table[sequence, max(0, first - 1) // size]
    run(with_batch(k, table=table))


@wrong(kernels.KVWrite, WRITE)
def truncates_to_bfloat16(k):
    cut = {name: (held(getattr(k, name)).view(np.uint32) & 0xFFFF0000).view(np.float32) for name in ("keys", "values")}
    run(k, **(cut if k.key_cache.dtype == "bfloat16" else {}))


@wrong(kernels.KVWrite, WRITE, base=Tiled)
def fills_the_last_page_with_its_padding_rows(k):
    fill_last_pages(k, np.nan)
    run(k)


@wrong(kernels.KVWrite, WRITE, base=Tiled, whole_page_writes=False)
def writes_whole_pages_without_declaring_it(k):
    fill_last_pages(k, 0)
    run(k)


@wrong(kernels.KVWrite, WRITE, base=Tiled)
def clears_the_rest_of_a_page_in_decode_too(k):
    size = k.key_cache.shape[2]
    for sequence, _, first in spans(k) if k.batch.use is PageTableUse.DECODE else ():
        held(k.key_cache)[held(k.batch.table)[sequence, first // size], :, first % size :] = 0
    run(k)


@wrong(kernels.PagedAttention, "kernels/test_padding.py", base=Tiled)
def drops_the_prefills_past_its_limit(k):
    positions = held(k.batch.positions).copy()
    if k.batch.use is PageTableUse.PREFILL_READ:
        positions[3 * len(positions) // k.batch.table.shape[0] :] = -1
    run(with_batch(k, positions=positions))


@wrong(kernels.KVWrite, WRITE)
def clears_a_page_when_a_chunk_enters_it(k):
    for sequence, _, _ in spans(k) if k.batch.use is PageTableUse.PREFILL_WRITE else ():
        held(k.key_cache)[held(k.batch.table)[sequence, 0]] = 0
    run(k)


@wrong(kernels.PagedAttention, ATTENTION)
def misses_the_first_token_of_a_new_page(k):
    run(without_the_newest_page(k))


@wrong(kernels.PagedAttention, ATTENTION, base=Tiled)
def misses_the_first_token_of_a_new_page_behind_low_precision(k):
    run(without_the_newest_page(k))


@wrong(kernels.PagedAttention, ATTENTION)
def maps_heads_by_remainder(k):
    (_, kv_heads, _, size), rows = k.key_cache.shape, k.queries.shape[0]
    run(k, queries=held(k.queries).reshape(rows, -1, kv_heads, size).swapaxes(1, 2).reshape(rows, -1))
    held(k.out)[:] = held(k.out).reshape(rows, kv_heads, -1, size).swapaxes(1, 2).reshape(rows, -1)


@wrong(kernels.PagedAttention, ATTENTION)
def has_a_window_one_too_wide(k):
    run(attrs.evolve(k, window=k.window and k.window + 1))


@wrong(kernels.PagedAttention, ATTENTION)
def multiplies_unused_slots_by_zero(k):
    run(k)
    for sequence, rows, first in spans(k):
        last = held(k.batch.table)[sequence, (first + rows.stop - rows.start - 1) // k.key_cache.shape[2]]
        held(k.out)[rows] += 0 * held(k.value_cache)[last].astype(np.float32).sum()


@wrong(kernels.PagedAttention, ATTENTION)
def derives_the_scale_from_the_head_size(k):
    run(attrs.evolve(k, scale=k.key_cache.shape[3] ** -0.5))


@wrong(kernels.PagedAttention, ATTENTION)
def rounds_queries_to_the_caches_dtype(k):
    run(k, queries=rounded(held(k.queries), k.key_cache.dtype))


@wrong(kernels.PagedAttention, ATTENTION)
def sees_at_most_2048_positions(k):
    run(attrs.evolve(k, window=min(k.window or 2048, 2048)))


@wrong(kernels.PagedAttention, ATTENTION)
def clamps_scores_in_place_of_subtracting_their_maximum(k):
    run(k, key_cache=np.clip(held(k.key_cache), -80, 80))


@wrong(kernels.PagedAttention, TREE, "tree")
def ignores_the_mask(k):
    run(attrs.evolve(k, mask=None))


@wrong(kernels.PagedAttention, TREE, "tree")
def reads_the_mask_as_bytes(k):
    run(k, mask=held(k.mask).astype(np.int8))


@wrong(kernels.PagedAttention, TREE, "tree")
def hides_the_rows_past_the_masks_width(k):
    run(k, mask=np.pad(held(k.mask), ((0, 0), (0, k.mask.shape[0]))))


@wrong(kernels.PagedAttention, TREE, "tree")
def gives_every_sequence_the_first_ones_mask(k):
    mask = held(k.mask).copy()
    for _, rows, _ in spans(k):
        mask[rows] = held(k.mask)[: rows.stop - rows.start]
    run(k, mask=mask)


@wrong(kernels.PagedAttention, f"{TREE}::test_a_window_counts_only_what_the_mask_leaves", "tree")
def counts_hidden_rows_in_the_window(k):
    mask, rows = held(k.mask).copy(), np.arange(k.mask.shape[0])
    mask[rows[:, None] - np.arange(k.mask.shape[1]) >= k.window] = 0
    run(k, mask=mask)


@wrong(kernels.KVMove, TREE)
def moves_from_the_last_to_the_first(k):
    (live,) = held(k.live)
    run(k, sources=held(k.sources)[:live][::-1], targets=held(k.targets)[:live][::-1])


@wrong(kernels.KVMove, TREE)
def moves_the_padding_too(k):
    run(k, live=k.sources.shape)


@wrong(kernels.KVMove, TREE)
def leaves_the_values_behind(k):
    run(k, value_cache=held(k.value_cache).copy())


@wrong(kernels.KVMove, TREE)
def moves_only_within_the_sources_block(k):
    size = k.key_cache.shape[2]
    run(k, targets=held(k.sources) // size * size + held(k.targets) % size)


@wrong(
    kernels.PagedAttention, "kernels/test_invariance.py::test_attention_in_any_chunks_and_pages", batch_invariant=True
)
def scales_queries_first_only_in_decode(k):
    early = np.float32(1.1 if k.batch.use is PageTableUse.DECODE else 1)
    run(attrs.evolve(k, scale=k.scale / float(early)), queries=held(k.queries) * early)
