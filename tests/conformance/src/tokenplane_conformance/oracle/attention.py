"""The kernels that know positions and pages, in float64, one row at a time."""

from collections.abc import Iterator

import numpy as np

from tokenplane import PageTableUse, kernels
from tokenplane_conformance.oracle.dense import live_rows
from tokenplane_conformance.oracle.estimate import Estimate, Results, State, computed, conversion_slack
from tokenplane_conformance.oracle.precision import Precision


def rope(k: kernels.Rope, state: State, precision: Precision) -> Results:
    positions = state[k.positions].value[live_rows(k, state)]
    rows, width, half = np.flatnonzero(positions >= 0), k.x.shape[1], k.cos.shape[1]
    x, x_slack = (array.reshape(len(rows), width // k.head_size, k.head_size) for array in state[k.x][rows])
    cos, sin = (state[table][positions[rows]][0][:, None] for table in (k.cos, k.sin))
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
        after = results[cache] = Estimate(*state[cache][...])
        for sequence, row, position, first in _live(k.batch, state):
            skipped = first // block_size if k.batch.use is PageTableUse.PREFILL_WRITE else 0
            slot = np.s_[table[sequence, position // block_size - skipped], :, position % block_size]
            new, slack = (array.reshape(kv_heads, head_size) for array in state[source][row])
            after.value[slot] = new
            after.slack[slot] = np.where(np.isfinite(new), slack + conversion_slack(cache, new), np.inf)
    return results


def kv_move(k: kernels.KVMove, state: State, precision: Precision) -> Results:
    size, live = k.key_cache.shape[2], state[k.live].value[0]
    results = {cache: Estimate(*state[cache][...]) for cache in (k.key_cache, k.value_cache)}
    for move in range(live):
        source, target = (divmod(state[slots].value[move], size) for slots in (k.sources, k.targets))
        for array in (array for after in results.values() for array in (after.value, after.slack)):
            array[target[0], :, target[1]] = array[source[0], :, source[1]]
    return results


def paged_attention(k: kernels.PagedAttention, state: State, precision: Precision) -> Results:
    _, kv_heads, block_size, head_size = k.key_cache.shape
    live = list(_live(k.batch, state))
    out, slack = np.empty((2, len(live), k.out.shape[1]))
    for index, (sequence, row, position, first) in enumerate(live):
        seen = np.arange(position + 1)
        if k.mask is not None:
            hidden = first + np.flatnonzero(state[k.mask].value[row] == 0)
            seen = seen[~np.isin(seen, hidden) | (seen == position)]
        seen = seen[-(k.window or len(seen)) :]
        slots = np.s_[state[k.batch.table].value[sequence, seen // block_size], :, seen % block_size]
        # Queries are [KV heads, heads of each, head size]; keys and values are [KV heads, seen, head size].
        q, q_slack = (array.reshape(kv_heads, -1, head_size) for array in state[k.queries][row])
        keys, key_slack = (array.transpose(1, 2, 0) for array in state[k.key_cache][slots])
        values, value_slack = (array.transpose(1, 0, 2) for array in state[k.value_cache][slots])

        scores = k.scale * q @ keys
        p = np.exp(scores - scores.max(axis=2, keepdims=True))
        p /= p.sum(axis=2, keepdims=True)
        y = p @ values

        # Scaled queries, scores and weights may each pass through an activation, as on tensor cores.
        size = np.abs(scores) + 2 * k.scale * np.sqrt(q**2 @ keys**2)
        drift = (precision.summed(head_size) / 2 + 2 * precision.stored) * size
        drift += 2 * k.scale * np.sqrt(q_slack**2 @ keys**2 + q**2 @ key_slack**2)
        moved = (p * drift) ** 2
        error = 2 * np.sqrt(moved @ values**2 + moved.sum(axis=2, keepdims=True) * y**2) + p @ value_slack
        error += (precision.summed(len(seen)) / 2 + 2 * precision.stored) * (np.abs(y) + 2 * np.sqrt(p**2 @ values**2))
        out[index], slack[index] = y.ravel(), error.ravel()
    return {k.out: computed(k.out, out, slack, np.array([row for _, row, _, _ in live], int))}


def _live(batch: kernels.PagedBatch, state: State) -> Iterator[tuple[int, int, int, int]]:
    """For each live row: its sequence, its index, its position, and its sequence's first position."""
    positions, starts = state[batch.positions].value.tolist(), state[batch.starts].value.tolist()
    for sequence in range(len(starts) - 1):
        for row in range(starts[sequence], starts[sequence + 1]):
            if positions[row] >= 0:
                yield sequence, row, positions[row], positions[starts[sequence]]
