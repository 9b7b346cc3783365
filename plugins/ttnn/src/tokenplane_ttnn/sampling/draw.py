"""The `Sample` kernel.

The chip finds each row's best few columns and its total weight, and those decide most draws. Any other row is searched
whole. Which way a row goes depends on that row alone.

The host knows each row's settings, so a launch leaves out every stage that no live row needs. For the other rows a
stage changes nothing. A launch with no live row is a warm-up: it runs every stage, so that none is compiled later.
"""

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.sampling import search
from tokenplane_ttnn.sampling.candidates import CANDIDATES, Draws, drawn_ranks
from tokenplane_ttnn.sampling.edits import Edits
from tokenplane_ttnn.sampling.folding import Fold, as_float32, folds, weights_of
from tokenplane_ttnn.sampling.inputs import contents, live_rows
from tokenplane_ttnn.sampling.likeliest import largest
from tokenplane_ttnn.sdk import Tensor, ttnn

_PADDING_SETTINGS = (0, 1, 0, 1, 0, 0)
"""A padding row is greedy, and has no cut and no penalty."""


def sample(chip: Chip, k: kernels.Sample) -> None:
    is_live, groups = live_rows(k), folds(chip, k.x)
    warms_up = not is_live.any()
    tokens = np.concatenate([_tokens(fold, k, is_live[fold.group], warms_up=warms_up) for fold in groups])
    k.out.handle.store(groups[0].upload(tokens, (1, 1, len(tokens), 1), "int32"))


def _tokens(fold: Fold, k: kernels.Sample, is_live: Array, *, warms_up: bool) -> Array:
    settings = np.where(is_live[:, None], contents(k.settings)[fold.group], _PADDING_SETTINGS)
    temperature, top_p, min_p, repetition, presence, frequency = settings.T
    draws = _draws(fold, k, temperature, top_p, min_p)
    edits = Edits(fold, k, is_live, warms_up=warms_up)
    if warms_up and edits.are_any:  # Logits with no edits keep their dtype, and so take other programs.
        _drawn(fold, fold.sortable(fold.logits(k.x)), draws, is_live, warms_up=True)
    tokens = _drawn(fold, edits.logits(repetition, presence, frequency), draws, is_live, warms_up=warms_up)
    edits.count(tokens)
    return tokens


def _draws(fold: Fold, k: kernels.Sample, temperature: Array, top_p: Array, min_p: Array) -> Draws:
    top_k, keys, counters = (contents(buffer)[fold.group] for buffer in (k.top_k, k.keys, k.counters))
    is_random = temperature > 0
    top_k = np.where(top_k > 0, top_k, fold.width)
    return Draws(
        temperature=np.where(is_random, temperature, 1),
        top_k=np.where(is_random, top_k, 1),
        top_p=top_p,
        min_p=min_p,
        uniform=_uniforms(keys, counters),
    )


def _drawn(fold: Fold, logits: Tensor, draws: Draws, is_live: Array, *, warms_up: bool) -> Array:
    """The column that each row draws from `sortable` logits, or -1."""
    values, columns = largest(fold, logits, CANDIDATES)
    totals = np.zeros(fold.rows)
    if warms_up or draws.top_k.max() > CANDIDATES:
        totals = _total_weights(fold, logits, values, draws.temperature)
    values, columns = fold.download(values), fold.download(columns)

    rows = np.flatnonzero(is_live & np.isfinite(values[:, 0]))
    ranks = drawn_ranks(values[rows], totals[rows], draws.of(rows), fold.width)
    tokens = np.full(fold.rows, -1)
    tokens[rows] = columns[rows, ranks]
    if len(undecided := rows[ranks < 0]):
        tokens[undecided] = search.drawn(fold, logits, undecided, draws)
    if warms_up:
        search.warm_up(fold, logits, draws)
    return tokens


def _total_weights(fold: Fold, logits: Tensor, ranked: Tensor, temperature: Array) -> Array:
    peak = ttnn.reshape(ttnn.slice(ranked, [0, 0, 0, 0], [1, 1, fold.rows, 1]), (1, fold.rows, 1, 1))
    total = fold.sum(weights_of(as_float32(logits), peak, fold.per_row(1 / temperature)))
    return fold.download(fold.unfolded(total))[:, 0]


def _uniforms(keys: Array, counters: Array) -> Array:
    """Each row's `u`, from SplitMix64."""
    low, high = keys.astype(np.uint32).astype(np.uint64).T
    bits = low + (high << np.uint64(32)) + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return np.asarray((bits >> np.uint64(32)) / 2**32)
