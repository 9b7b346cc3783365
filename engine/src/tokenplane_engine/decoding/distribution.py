"""Draws from a truncated softmax, and reads log-probabilities. Pure functions of logits and uniform numbers."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.outputs import Logprobs
from tokenplane_engine.scheduling.tree import Proposal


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


def _truncate(logits: Array, rule: Truncation) -> tuple[Array, Array, int]:
    """The logits in order, the running sums of their weights, and how many tokens are kept."""
    ranked = np.sort(logits)[::-1][: rule.top_k or None]
    sums = np.cumsum(weights := _weights(ranked, ranked[0], rule), dtype=np.float64)
    kept = min(int(np.searchsorted(sums, rule.top_p * sums[-1])) + 1, len(sums))
    if rule.min_p:
        kept = min(kept, int(np.count_nonzero(weights >= rule.min_p)))
    return ranked, sums, kept


def _weights(logits: Array, peak: float, rule: Truncation) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.exp((logits - peak) / np.float32(rule.temperature)))


def probabilities_of(logits: Array, rule: Truncation) -> Array:
    """The distribution that `draw_from_logits` draws from."""
    ranked, sums, kept = _truncate(logits, rule)
    dropped = logits < ranked[kept - 1]
    dropped[np.flatnonzero(logits == ranked[kept - 1])[kept - np.count_nonzero(ranked > ranked[kept - 1]) :]] = True
    return np.where(dropped, 0, _weights(logits, ranked[0], rule).astype(np.float64) / sums[kept - 1])


def accept_or_redraw(target: Array, guess: int, proposal: Proposal, draws: tuple[float, float]) -> int:
    """A draw from `target`, which is `guess`, a draw from `proposal`, as often as that can be."""
    if draws[0] * proposal[guess] < target[guess]:
        return guess
    rest = target.copy()
    rest[list(proposal)] -= list(proposal.values())
    sums = np.cumsum(rest.clip(0))
    return int(np.searchsorted(sums, draws[1] * sums[-1], side="right")) if sums[-1] else guess


def draw_from_logits(logits: Array, rule: Truncation, draws: tuple[float, float], bound: float | None = None) -> int:
    """Draw by the inverse of the cumulative distribution.

    With a `bound` on the kept probability, the first draw is scaled by it, and only if that lands past
    the kept tokens is the second one used. The two together are exact.
    """
    ranked, sums, kept = _truncate(logits, rule)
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


def likeliest(logits: Array, count: int) -> Array:
    """The ids of the `count` largest, by logit and then by id."""
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")][:count]


def log_total(logits: Array) -> float:
    """What to take from a logit to get its log-probability."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def log_probabilities(logits: Array, token: int, count: int, also: Sequence[int] = ()) -> Logprobs:
    """Those of `token`, of the `count` likeliest, and of `also`."""
    ids, total = [token, *(likeliest(logits, count).tolist() if count else ()), *also], log_total(logits)
    return {id: logit - total for id, logit in zip(ids, logits[ids].tolist(), strict=True)}
