"""The rotation, and the kernels that write pages, in float64."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenplane import Array, PageTableUse, kernels
from tokenplane_conformance.oracle import int8_kv
from tokenplane_conformance.oracle.dense import live_rows
from tokenplane_conformance.oracle.estimate import Results, State, computed, conversion_slack
from tokenplane_conformance.oracle.precision import Precision


def rope(k: kernels.Rope, state: State, precision: Precision) -> Results:
    positions = state[k.positions].value[live_rows(k, state)]
    rows, width, half = np.flatnonzero(positions >= 0), k.x.shape[1], k.cos.shape[1]
    x, x_slack = (array.reshape(len(rows), width // k.head_size, k.head_size) for array in state[k.x][rows])
    cos, sin = (state[table][state[table].locate(positions[rows])][0][:, None] for table in (k.cos, k.sin))
    error = x_slack + (precision.stored + 2 * precision.computed) * np.abs(x)
    y, slack = x.copy(), x_slack.copy()
    low, high = np.s_[..., :half], np.s_[..., half : 2 * half]
    for own, other, sign in ((low, high, -1), (high, low, 1)):
        y[own] = x[own] * cos + sign * x[other] * sin
        slack[own] = error[own] * np.abs(cos) + error[other] * np.abs(sin)
    return {k.out: computed(k.out, y.reshape(-1, width), slack.reshape(-1, width), rows)}


def kv_write(k: kernels.KVWrite, state: State, precision: Precision) -> Results:
    _, kv_heads, block_size, head_size = k.key_cache.shape
    table, results = state[k.batch.table].value, {}
    for source, cache in ((k.keys, k.key_cache), (k.values, k.value_cache)):
        after = results[cache] = state[cache].copy()
        for sequence, rows, positions in live_sequences(k.batch, state):
            skipped = positions[0] // block_size if k.batch.use is PageTableUse.PREFILL_WRITE else 0
            blocks = table[sequence, positions // block_size - skipped]
            slots = np.s_[after.locate(blocks), :, positions % block_size]
            new, slack = (array.reshape(-1, kv_heads, head_size) for array in state[source][rows])
            if cache.dtype == "int8":
                after.value[slots], after.slack[slots] = int8_kv.written(new, slack)
            else:
                after.value[slots] = new
                after.slack[slots] = np.where(np.isfinite(new), slack + conversion_slack(cache, new), np.inf)
    return results


def kv_move(k: kernels.KVMove, state: State, precision: Precision) -> Results:
    size, live = k.key_cache.shape[2], state[k.live].value[0]
    sources, targets = (state[slots].value[:live] for slots in (k.sources, k.targets))
    results = {cache: state[cache].copy() for cache in (k.key_cache, k.value_cache)}
    for after in results.values():
        moves = np.column_stack(
            [after.locate(sources // size), sources % size, after.locate(targets // size), targets % size]
        )
        for source_block, source_offset, target_block, target_offset in moves.tolist():
            for array in (after.value, after.slack):
                array[target_block, :, target_offset] = array[source_block, :, source_offset]
    return results


def live_sequences(batch: kernels.PagedBatch, state: State) -> Iterator[tuple[int, Array, Array]]:
    """For each sequence that has live rows: its number, those rows, and their positions."""
    positions, starts = state[batch.positions].value, state[batch.starts].value.tolist()
    for sequence, (start, stop) in enumerate(pairwise(starts)):
        rows = start + np.flatnonzero(positions[start:stop] >= 0)
        if len(rows):
            yield sequence, rows, positions[rows]
