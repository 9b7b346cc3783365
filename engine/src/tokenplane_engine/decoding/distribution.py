"""Draws from a truncated softmax, and reads log-probabilities. Pure functions of logits and uniform numbers."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.outputs import Logprobs


class Truncation(NamedTuple):
    """Tokens are ranked by logit, then by id. These keep a leading run of them, in this order."""

    temperature: float
    top_k: int
    """0 keeps all."""
    top_p: float
    min_p: float


def stream_key(seed: int, index: int) -> int:
    """Names one output's random numbers."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, index), digest_size=8).digest(), "little")


def uniforms(key: int, position: int) -> tuple[float, float]:
    """Two numbers in [0, 1) that depend on nothing but their arguments, so a seeded request always repeats.

    They are the halves of SplitMix64's output at that position.
    """
    bits = (key + position * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    bits ^= bits >> 31
    return (bits >> 32) / 2**32, bits % 2**32 / 2**32


def draw_from_logits(logits: Array, rule: Truncation, draws: tuple[float, float], bound: float | None = None) -> int:
    """Draw by the inverse of the cumulative distribution.

    With a `bound` on the kept probability, the first draw is scaled by it, and only if that lands past
    the kept tokens is the second one used. The two together are exact.
    """
    ranked = np.sort(logits)[::-1][: rule.top_k or None]
    with np.errstate(over="ignore"):
        weights = np.exp((ranked - ranked[0]) / np.float32(rule.temperature))
    sums = np.cumsum(weights, dtype=np.float64)
    kept = min(int(np.searchsorted(sums, rule.top_p * sums[-1])) + 1, len(sums))
    if rule.min_p:
        kept = min(kept, int(np.count_nonzero(weights >= rule.min_p)))
    point = draws[0] * (sums[kept - 1] if bound is None else bound * sums[-1])
    if point >= sums[kept - 1]:
        point = draws[1] * sums[kept - 1]
    rank = int(np.searchsorted(sums, point, side="right"))
    tied = np.flatnonzero(logits == ranked[rank])
    return int(tied[rank - np.count_nonzero(ranked > ranked[rank])])


def draw_from_candidates(
    ids: Array, probabilities: list[float], rule: Truncation, draws: tuple[float, float], logits: Callable[[], Array]
) -> int:
    """The same distribution from the likeliest tokens alone. `logits` is read only if the draw lands past them."""
    if rule.top_k > len(probabilities):
        return draw_from_logits(logits(), rule, draws)
    sums = list(accumulate(probabilities[: rule.top_k or None]))
    kept = bisect_left(sums, rule.top_p * (sums[-1] if rule.top_k else 1)) + 1
    if rule.min_p and probabilities[-1] < (floor := rule.min_p * probabilities[0]):
        kept = min(kept, sum(probability >= floor for probability in probabilities))
    if kept <= len(sums):
        return int(ids.item(bisect_right(sums, draws[0] * sums[kept - 1])))
    # The kept tokens go on past the candidates, and the one that crosses top_p is no likelier than the last.
    bound = min(1.0, rule.top_p + probabilities[-1])
    if (point := draws[0] * bound) < sums[-1]:
        return int(ids.item(bisect_right(sums, point)))
    return draw_from_logits(logits(), rule, draws, bound)


def log_probabilities(logits: Array, token: int, count: int) -> Logprobs:
    """Those of `token` and of the `count` likeliest."""
    peak = logits.max()
    total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    ids = [token]
    if count:
        likeliest = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        ids += likeliest[np.argsort(-logits[likeliest], kind="stable")][:count].tolist()
    return {id: logit - total for id, logit in zip(ids, logits[ids].tolist(), strict=True)}
