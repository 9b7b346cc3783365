"""The cuts and the draw among each row's best few columns, on the host.

Only the host can choose whether to search a whole row, so it has to wait for the chip in any case. Reading the
candidates then costs little more than reading a flag would, and saves the programs of the cuts.
"""

from typing import NamedTuple

import numpy as np

from tokenplane import Array

CANDIDATES = 64
_SMALLEST_WEIGHT = np.finfo(np.float32).tiny


class Draws(NamedTuple):
    """What decides each row's draw. A greedy row has a `top_k` of 1, and a row with no such cut has its width."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    uniform: Array

    def of(self, rows: Array) -> "Draws":
        return Draws(*(setting[rows] for setting in self))


def drawn_ranks(values: Array, totals: Array, draws: Draws, width: int) -> Array:
    """The rank of each row's result, or -1 where its candidates do not decide that.

    `values` are each row's largest logits, in order, and the first is finite. `totals` are the weights of whole rows.
    They do not matter where top-k keeps only candidates.

    A cut that falls past the candidates leaves the kept weight known only within bounds. The row is still decided
    if its draw gives the same candidate at both.
    """
    temperature, top_k, top_p, min_p, uniform = (setting[:, None] for setting in draws)
    count = values.shape[1]
    weights = np.exp((values.astype(np.float64) - values[:, :1]) / temperature)
    weights[weights < _SMALLEST_WEIGHT] = 0
    sums = np.cumsum(weights, axis=1)
    known = sums[:, -1:]  # The weight of all the candidates.
    lightest = weights[:, -1:]  # No column past the candidates weighs more.
    total = np.maximum(totals[:, None], known)

    def of_first(columns: Array) -> Array:
        """The weight of each row's first `columns`, or of all its candidates if they are fewer."""
        return np.take_along_axis(sums, np.minimum(columns, count) - 1, axis=1)

    def after_top_p(weight: Array, overshoot: Array | float) -> Array:
        """What top-p keeps of `weight`. Past the candidates, the column that reaches the goal adds `overshoot`."""
        goal = top_p * weight
        among_candidates = of_first(1 + _count(sums < goal))
        past_them = np.minimum(goal + overshoot, weight)
        return np.where(goal <= known, among_candidates, past_them)

    # `least` and `most` bound the weight that is kept: after top-k, then after top-p, then after min-p.
    most = np.minimum(of_first(top_k) + np.maximum(top_k - count, 0) * lightest, total)
    least = np.where(top_k < width, of_first(top_k), most)

    least, most = after_top_p(least, 0), after_top_p(most, lightest)

    heavy = of_first(_count(weights >= min_p))  # The best column weighs 1, so `min_p` is itself a weight.
    least = np.where(min_p > 0, np.minimum(least, heavy), least)
    most = np.where(min_p > lightest, np.minimum(most, heavy), most)

    rank_at_least, rank_at_most = _count(sums <= uniform * least), _count(sums <= uniform * most)
    is_decided = (rank_at_least == rank_at_most) & (rank_at_most < count)
    return np.where(is_decided, rank_at_least, -1)[:, 0]


def _count(flags: Array) -> Array:
    return np.asarray(flags.sum(axis=1, keepdims=True))
