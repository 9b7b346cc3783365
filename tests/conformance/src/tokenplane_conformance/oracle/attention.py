"""Attention in float64. A long context is taken a piece at a time, so that it stays in the processor's cache."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tokenplane import Array, kernels
from tokenplane_conformance.oracle.estimate import Estimate, Results, State, Values, computed
from tokenplane_conformance.oracle.pages import live_sequences
from tokenplane_conformance.oracle.precision import Precision

_PIECE_ELEMENTS = 1 << 16  # Of keys or values.
_MOST_SCORES = 1 << 20  # That are held at one time, unless one row has more.
_LARGEST_REAL_CAP = 64


class _Piece(NamedTuple):
    """Some of a sequence's keys or values, as [KV heads, positions, head size]. `slack` is None if they are exact."""

    positions: slice
    value: Array
    slack: Array | None


def paged_attention(k: kernels.PagedAttention, state: State, precision: Precision) -> Results:
    _, kv_heads, block_size, head_size = k.key_cache.shape
    out, slack = np.full((2, *k.out.shape), np.nan)
    for sequence, rows, positions in live_sequences(k.batch, state):
        first, length = int(positions[0]), int(positions[-1]) + 1
        oldest = max(0, first - k.window + 1) // block_size if k.window else 0
        blocks = state[k.batch.table].value[sequence, oldest : (length - 1) // block_size + 1]
        context = np.arange(oldest * block_size, (oldest + len(blocks)) * block_size)
        step = max(1, _MOST_SCORES * head_size // (k.out.shape[1] * len(context)))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            visible = _visible(k, state, part, positions[start : start + step], first, context)
            # Queries are [KV heads, rows, heads of each, head size].
            q, q_slack = (a.reshape(len(part), kv_heads, -1, head_size).swapaxes(0, 1) for a in state[k.queries][part])
            scores = _scores(q, q_slack, _pieces(state[k.key_cache], blocks), len(context), k.scale, precision)
            if k.softcap is not None:
                scores = _capped(scores, k.softcap, precision)
            sinks = None if k.sinks is None else state[k.sinks][:][0].reshape(kv_heads, 1, -1, 1)
            weights, moved = _weights(scores, visible, sinks, precision)
            results = _weighted(weights, moved, _pieces(state[k.value_cache], blocks), visible, precision)
            out[part], slack[part] = (array.swapaxes(0, 1).reshape(len(part), -1) for array in results)
    return {k.out: computed(k.out, out, slack)}


def packed_attention(k: kernels.PackedAttention, state: State, precision: Precision) -> Results:
    kv_heads, heads = k.keys.shape[1] // k.head_size, k.queries.shape[1] // k.head_size
    out, slack = np.full((2, *k.out.shape), np.nan)
    for first, stop in itertools.pairwise(state[k.starts].value.tolist()):
        own, context = slice(first, stop), np.arange(first, stop)
        if first >= stop or not (_finite_rows(state[k.keys], own) & _finite_rows(state[k.values], own)).all():
            continue  # Such a key or value may spoil its whole sequence, even the rows that do not see it.
        keys, values = (_packed_pieces(state[buffer], own, kv_heads) for buffer in (k.keys, k.values))
        rows = context[_finite_rows(state[k.queries], own)]
        step = max(1, _MOST_SCORES // (heads * len(context)))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            last_seen = part if k.causal else np.full(len(part), stop - 1)
            visible = context <= last_seen[:, None, None]
            shape = len(part), kv_heads, -1, k.head_size
            q, q_slack = (array.reshape(shape).swapaxes(0, 1) for array in state[k.queries][part])
            scores = _scores(q, q_slack, keys, len(context), k.scale, precision)
            results = _weighted(*_weights(scores, visible, None, precision), values, visible, precision)
            out[part], slack[part] = (array.swapaxes(0, 1).reshape(len(part), -1) for array in results)
    return {k.out: computed(k.out, out, slack)}


def _finite_rows(held: Estimate, rows: slice) -> Array:
    value, slack = held[rows]
    return np.asarray(np.isfinite(value + slack).all(axis=1))


def _packed_pieces(held: Estimate, rows: slice, kv_heads: int) -> list[_Piece]:
    count, step = rows.stop - rows.start, max(1, _PIECE_ELEMENTS // held.value.shape[1])
    value, slack = (array.reshape(count, kv_heads, -1).swapaxes(0, 1) for array in held[rows])
    parts = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    return [_Piece(part, value[:, part], None if held.is_exact else slack[:, part]) for part in parts]


def _visible(
    k: kernels.PagedAttention, state: State, rows: Array, positions: Array, first: int, context: Array
) -> Array:
    """[rows, 1, context]: which positions each row attends to."""
    visible: Array = context <= positions[:, None]
    if k.mask is not None:
        in_step = np.flatnonzero((context >= first) & (context < first + k.mask.shape[1]))
        is_shown = state[k.mask].value[rows, : len(in_step)] != 0
        visible[:, in_step] &= is_shown | (context[in_step] == positions[:, None])
    if k.window:
        seen_after = visible.sum(axis=1, keepdims=True) - visible.cumsum(axis=1)
        visible &= seen_after < k.window
    return visible[:, None]


def _pieces(cache: Estimate, blocks: Array) -> Iterator[_Piece]:
    _, kv_heads, block_size, head_size = cache.value.shape
    places, step = cache.locate(blocks), max(1, _PIECE_ELEMENTS // (kv_heads * block_size * head_size))

    def in_order(pages: Array) -> Array:
        return pages.swapaxes(0, 1).astype(np.float64, order="C").reshape(kv_heads, -1, head_size)

    for start in range(0, len(places), step):
        part = places[start : start + step]
        positions = slice(start * block_size, (start + len(part)) * block_size)
        yield _Piece(positions, in_order(cache.value[part]), None if cache.is_exact else in_order(cache.slack[part]))


def _times(a: Array, b: Array) -> Array:
    """[KV heads, rows, heads of each, n] times [KV heads, n, m], as one product for each KV head."""
    product: Array = a.reshape(len(a), -1, a.shape[-1]) @ b
    return product.reshape(*a.shape[:-1], -1)


def _scores(
    q: Array, q_slack: Array, keys: Iterable[_Piece], length: int, scale: float, precision: Precision
) -> Values:
    scores, drift = np.empty((2, *q.shape[:-1], length))
    for positions, value, slack in keys:
        transposed = value.swapaxes(1, 2)
        squares = transposed * transposed
        scores[..., positions] = score = scale * _times(q, transposed)
        # Scaled queries, scores and weights may each pass through an activation, as on tensor cores.
        size = np.abs(score) + 2 * scale * np.sqrt(_times(q**2, squares))
        carried = _times(q_slack**2, squares)
        if slack is not None:
            carried += _times(q**2, slack.swapaxes(1, 2) ** 2)
        own = (precision.summed(q.shape[-1]) / 2 + 2 * precision.stored) * size
        drift[..., positions] = own + 2 * scale * np.sqrt(carried)
    return scores, drift


def _capped(values: Values, cap: float, precision: Precision) -> Values:
    scores, drift = values
    capped, steepest = cap * np.tanh(scores / cap), 1 - np.tanh(np.maximum(np.abs(scores) - drift, 0) / cap) ** 2
    # A tanh that is made from an exponential is only known to a few roundings of 1.
    own = 4 * precision.computed * min(cap, _LARGEST_REAL_CAP) + 2 * precision.stored * np.abs(capped)
    return capped, steepest * drift + own


def _weights(values: Values, visible: Array, sinks: Array | None, precision: Precision) -> tuple[Array, Array]:
    """The softmax over the visible positions, and the square of how far the errors of the scores may move it.

    A sink is one more column, after the last position.
    """
    scores, drift = np.where(visible, values[0], -np.inf), np.where(visible, values[1], 0)
    if sinks is not None:
        column = np.broadcast_to(sinks, (*scores.shape[:-1], 1))
        scores = np.concatenate([scores, column], axis=-1)
        drift = np.concatenate([drift, (4 * precision.computed + 2 * precision.stored) * np.abs(column)], axis=-1)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights, (weights * drift) ** 2


def _weighted(
    weights: Array, moved: Array, values: Iterable[_Piece], visible: Array, precision: Precision
) -> tuple[Array, Array]:
    """The weighted sum of the values, and its slack."""
    y = spread = size = carried = np.zeros(())
    for positions, value, slack in values:
        p, squares = weights[..., positions], value * value
        is_undefined = ~np.isfinite(squares if slack is None else squares + slack)
        if is_undefined.any():  # That spoils only the rows that see it.
            y = y + np.where(visible[:, 0, positions] @ is_undefined, np.nan, 0)[:, :, None]
            value[is_undefined] = squares[is_undefined] = 0
        y = y + _times(p, value)
        spread, size = spread + _times(moved[..., positions], squares), size + _times(p**2, squares)
        if slack is not None:
            carried = carried + _times(p, np.where(is_undefined, 0, slack))
    error = 2 * np.sqrt(spread + moved.sum(axis=-1, keepdims=True) * y**2) + carried
    # All the weights that are not counted add up to less than one rounding.
    terms = (weights * visible.sum(axis=-1, keepdims=True) > precision.computed).sum(axis=-1, keepdims=True)
    return y, error + (precision.summed(terms) / 2 + 2 * precision.stored) * (np.abs(y) + 2 * np.sqrt(size))
