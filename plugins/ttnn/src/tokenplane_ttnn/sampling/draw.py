"""The `Sample` kernel.

The host knows each row's settings, so a launch leaves out every stage that no live row needs. For the other rows a
stage changes nothing. A launch with no live row is a warm-up: it runs every stage, so that none is compiled later.
"""

from typing import NamedTuple

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.sampling.edits import Edits
from tokenplane_ttnn.sampling.folding import Fold, folds, store
from tokenplane_ttnn.sampling.inputs import contents, live_rows
from tokenplane_ttnn.sampling.ranking import Ranking
from tokenplane_ttnn.sdk import Tensor, ttnn

_PADDING_SETTINGS = (0, 1, 0, 1, 0, 0)
_LARGEST_DRAW = 1 - 2.0**-23
"""Its product with a sum is less than that sum, however the chip rounds."""
_SMALLEST_SHARE = 1e-30
"""The chip may flush a smaller `top_p` to 0. This keeps the same one column."""
_UNREACHABLE = 2.0**30
"""As `top_k` or `top_p`, it cuts nothing."""


class _Draws(NamedTuple):
    """What decides each row's draw. A greedy row is one that draws 0, with no cuts."""

    are_random: bool
    """Whether any row is not greedy."""
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    uniform: Array


def sample(chip: Chip, k: kernels.Sample) -> None:
    is_live = live_rows(k)
    warms_up = not is_live.any()
    store(k.out, [_tokens(fold, k, is_live[fold.group], warms_up=warms_up) for fold in folds(chip, k.x)])


def _tokens(fold: Fold, k: kernels.Sample, is_live: Array, *, warms_up: bool) -> Tensor:
    settings = np.where(is_live[:, None], contents(k.settings)[fold.group], _PADDING_SETTINGS).T
    draws = _draws(fold, k, *settings[:3])
    edits = Edits(fold, k, is_live, warms_up=warms_up)
    logits, is_finite = edits.logits(*settings[3:])
    peak = fold.max(logits)

    if warms_up or not draws.are_random:
        tokens = fold.min(ttnn.where(ttnn.eq(logits, peak), fold.columns(), float(fold.size)))
    if warms_up or draws.are_random:
        bits = 16 if k.x.dtype == "bfloat16" and not edits.change_values else 32
        ranking = Ranking(fold, logits, bits, warms_up=warms_up)
        tokens = _drawn(fold, ranking, logits, peak, draws, warms_up=warms_up)
    tokens = ttnn.where(ttnn.multiply(is_finite, ttnn.isfinite(peak)), tokens, -1.0)
    edits.count(tokens)
    return fold.unfolded(tokens)


def _draws(fold: Fold, k: kernels.Sample, temperature: Array, top_p: Array, min_p: Array) -> _Draws:
    top_k, keys, counters = (contents(buffer)[fold.group] for buffer in (k.top_k, k.keys, k.counters))
    is_random = temperature > 0
    return _Draws(
        are_random=bool(is_random.any()),
        temperature=np.where(is_random, temperature, 1),
        top_k=np.where(is_random & (top_k > 0) & (top_k < fold.width), top_k, _UNREACHABLE),
        top_p=np.where(is_random & (top_p < 1), np.maximum(top_p, _SMALLEST_SHARE), _UNREACHABLE),
        min_p=np.where(is_random, min_p, 0),
        uniform=np.where(is_random, np.minimum(_uniforms(keys, counters), _LARGEST_DRAW), 0),
    )


def _drawn(fold: Fold, ranking: Ranking, logits: Tensor, peak: Tensor, draws: _Draws, *, warms_up: bool) -> Tensor:
    """Each cut sets the weights of the columns that it drops to 0. The draw is among the rest."""
    weights = ttnn.exp(ttnn.multiply(ttnn.subtract(logits, peak), fold.per_row(1 / draws.temperature)))
    if warms_up or draws.top_k.min() < _UNREACHABLE:
        weights = ttnn.multiply(weights, ranking.first(fold.per_row(draws.top_k)))
    if warms_up or draws.top_p.min() < _UNREACHABLE:
        goal = ttnn.multiply(fold.sum(weights), fold.per_row(draws.top_p))
        weights = ttnn.multiply(weights, ranking.reaching(weights, goal))
    if warms_up or draws.min_p.any():
        weights = ttnn.multiply(weights, ttnn.ge(weights, fold.per_row(draws.min_p)))
    return ranking.passing(weights, ttnn.multiply(fold.sum(weights), fold.per_row(draws.uniform)))


def _uniforms(keys: Array, counters: Array) -> Array:
    """Each row's `u`, from SplitMix64."""
    low, high = keys.astype(np.uint32).astype(np.uint64).T
    bits = low + (high << np.uint64(32)) + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return np.asarray((bits >> np.uint64(32)) / 2**32)
