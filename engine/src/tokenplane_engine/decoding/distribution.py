"""Draws tokens from a truncated softmax, and computes log-probabilities.

Everything here is a pure function of logits and uniform random numbers.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.outputs import Logprobs
from tokenplane_engine.scheduling.tree import Proposal

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
"""What SplitMix64 adds to its state for each number."""


class Truncation(NamedTuple):
    """Says which tokens may be drawn.

    Tokens are ranked by logit, then by id. The fields apply in the order below, and keep the leading tokens.
    """

    temperature: float
    top_k: int
    """0 keeps all."""
    top_p: float
    min_p: float


def stream_key(seed: int, index: int) -> int:
    """Return the key of the stream of random numbers for a request's output `index`."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, index), digest_size=8).digest(), "little")


def uniforms(key: int, position: int) -> tuple[float, float]:
    """Return two numbers in [0, 1): the halves of SplitMix64's output at `position`.

    They depend on nothing but the arguments, so a seeded request always repeats.
    """
    bits = (key + position * GOLDEN_GAMMA) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    bits ^= bits >> 31
    return (bits >> 32) / 2**32, bits % 2**32 / 2**32


def _truncate(logits: Array, rule: Truncation) -> tuple[Array, Array, int]:
    """Return the logits from the largest down, the running sums of their weights, and how many tokens are kept."""
    ranked = np.sort(logits)[::-1][: rule.top_k or None]
    weights = _weights(ranked, ranked[0], rule)
    sums = np.cumsum(weights, dtype=np.float64)
    kept = min(int(np.searchsorted(sums, rule.top_p * sums[-1])) + 1, len(sums))
    if rule.min_p:
        kept = min(kept, int(np.count_nonzero(weights >= rule.min_p)))
    return ranked, sums, kept


def _weights(logits: Array, peak: float, rule: Truncation) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.exp((logits - peak) / np.float32(rule.temperature)))


def probabilities_of(logits: Array, rule: Truncation) -> Array:
    """Return the distribution that a `Ranking` draws from."""
    ranked, sums, kept = _truncate(logits, rule)
    cutoff = ranked[kept - 1]
    dropped = logits < cutoff
    # Of the tokens that tie at the cutoff, those with the lowest ids are kept.
    tied = np.flatnonzero(logits == cutoff)
    kept_ties = kept - np.count_nonzero(ranked > cutoff)
    dropped[tied[kept_ties:]] = True
    return np.where(dropped, 0, _weights(logits, ranked[0], rule).astype(np.float64) / sums[kept - 1])


def accept_or_redraw(target: Array, draft_token: int, proposal: Proposal, draws: tuple[float, float]) -> int:
    """Accept `draft_token`, which was drawn from `proposal`, or draw another token in its place.

    This is the rejection step of speculative sampling: the result follows `target` exactly.
    """
    if draws[0] * proposal[draft_token] < target[draft_token]:
        return draft_token
    residual = target.copy()
    residual[list(proposal)] -= list(proposal.values())
    sums = np.cumsum(residual.clip(0))
    return int(np.searchsorted(sums, draws[1] * sums[-1], side="right")) if sums[-1] else draft_token


class Ranking:
    """A row of logits, sorted and truncated, from which any number of tokens can be drawn."""

    def __init__(self, logits: Array, rule: Truncation) -> None:
        self._logits = logits
        self._ranked, self._sums, self._kept = _truncate(logits, rule)

    def draw(self, uniform: float) -> int:
        """Draw a token by inverting the cumulative distribution, as the `Sample` kernel does."""
        ranked, sums = self._ranked, self._sums
        rank = int(np.searchsorted(sums, uniform * sums[self._kept - 1], side="right"))
        tied = np.flatnonzero(self._logits == ranked[rank])
        return int(tied[rank - np.count_nonzero(ranked > ranked[rank])])


def draw_from_candidates(
    ids: Array, probabilities: list[float], rule: Truncation, uniform: float, logits: Callable[[], Array]
) -> int:
    """Draw the token that a `Ranking` would, but from the likeliest tokens alone if they decide it.

    `logits` fetches the whole row, and is called only if they do not.
    """
    if rule.top_k > len(probabilities):
        return Ranking(logits(), rule).draw(uniform)
    sums = list(accumulate(probabilities[: rule.top_k or None]))
    kept = bisect_left(sums, rule.top_p * (sums[-1] if rule.top_k else 1)) + 1
    floor = rule.min_p * probabilities[0]
    if probabilities[-1] < floor:
        kept = min(kept, sum(probability >= floor for probability in probabilities))
    if kept <= len(sums):
        return int(ids.item(bisect_right(sums, uniform * sums[kept - 1])))
    # The kept tokens go on past the candidates, and the one that crosses top_p is no likelier than the last.
    least_total = sums[-1] if rule.min_p else rule.top_p
    most_total = min(1.0, rule.top_p + probabilities[-1])
    rank = bisect_right(sums, uniform * most_total)
    if rank < len(sums) and rank == bisect_right(sums, uniform * least_total):
        return int(ids.item(rank))
    return Ranking(logits(), rule).draw(uniform)


def likeliest(logits: Array, count: int) -> Array:
    """Return the ids of the `count` largest logits, ordered by logit and then by id."""
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")][:count]


def log_total(logits: Array) -> float:
    """Return the log-sum-exp of `logits`. A logit minus this is a log-probability."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def log_probabilities(logits: Array, token: int, count: int, also: Sequence[int] = ()) -> Logprobs:
    """Return the log-probabilities of `token`, of the `count` likeliest tokens, and of the tokens in `also`."""
    top = likeliest(logits, count).tolist() if count else []
    ids = [token, *top, *also]
    total = log_total(logits)
    return {id: logit - total for id, logit in zip(ids, logits[ids].tolist(), strict=True)}
