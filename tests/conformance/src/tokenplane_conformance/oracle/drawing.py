"""The columns that `Sample` may draw from one row of edited logits.

Rounding blurs a draw in two ways. It moves the running sums, so a draw near a boundary has several right ranks. It
also moves the edited logits, so a column that nearly ties with another has several right ranks. A column is right if
it may have a rank that may be drawn.
"""

from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_conformance.oracle.estimate import Values
from tokenplane_conformance.oracle.precision import FLOAT32, UNDERFLOW

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""SplitMix64's output function. Each round is `z = (z ^ z >> shift) * factor`."""
_FIXED_POINT_STEP = 2.0**-32  # A weight may be cut to a multiple of this, so that its sums are exact integers.


class Draw(NamedTuple):
    """What decides a row's draw, besides its logits."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    u: float


def uniforms(keys: Array, counters: Array) -> Array:
    """Each row's `u`."""
    low, high = keys.astype(np.uint32).astype(np.uint64).T
    z = (high << np.uint64(32) | low) + counters.astype(np.uint64) * np.uint64(GOLDEN_GAMMA)
    for shift, factor in MIXING_ROUNDS:
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray((z >> np.uint64(32)) / 2.0**32)


def drawable(logits: Values, draw: Draw) -> Array:
    """The indices into `logits` that are right, in the order of their ranks."""
    order = np.lexsort((logits[1], -logits[0]))
    value, slack = (array[order] for array in logits)
    # Whatever the true order is, the value of each rank is between these two.
    lowest, highest = (-np.sort(-bound, kind="stable") for bound in (value - slack, value + slack))
    first, last = _drawn_ranks(lowest, highest, draw) if draw.temperature else (0, 0)
    earliest, latest = _possible_ranks((value, slack), lowest, highest)
    return np.asarray(order[(earliest <= last) & (latest >= first)])


def _possible_ranks(ranked: Values, lowest: Array, highest: Array) -> tuple[Array, Array]:
    """The earliest and the latest rank of each column. Equal logits with equal edits tie exactly, and never swap."""
    value, slack = ranked
    ranks = np.arange(len(value))
    if not slack.any():
        return ranks, ranks
    starts_tie = np.append(True, (np.diff(value) != 0) | (np.diff(slack) != 0))
    starts, tie = np.flatnonzero(starts_tie), np.cumsum(starts_tie) - 1
    tied_before, tied_after = ranks - starts[tie], np.append(starts[1:], len(value))[tie] - 1 - ranks
    surely_above = np.searchsorted(-lowest, -(value + slack), side="left")
    perhaps_not_below = np.searchsorted(-highest, -(value - slack), side="right")
    return surely_above + tied_before, perhaps_not_below - 1 - tied_after


def _drawn_ranks(lowest: Array, highest: Array, draw: Draw) -> tuple[int, int]:
    """The first and the last rank that may be drawn."""
    top_k = slice(draw.top_k or None)
    lightest = _weights(lowest[top_k] - highest[0], draw.temperature, -1)
    heaviest = _weights(highest[top_k] - lowest[0], draw.temperature, 1)
    least_sums, most_sums = np.cumsum(lightest), np.cumsum(heaviest)

    error = sum_error(heaviest)
    fewest = 1 + np.searchsorted(most_sums + error, draw.top_p * least_sums[-1])
    most = 1 + np.searchsorted(least_sums - error, draw.top_p * most_sums[-1])
    fewest = min(fewest, np.count_nonzero(lightest >= draw.min_p))
    # A weight that float32 cannot hold adds nothing to the running sum, so it is never drawn.
    most = min(most, np.count_nonzero(heaviest >= max(draw.min_p, UNDERFLOW["float32"])))

    error = sum_error(heaviest[:most])
    first = np.searchsorted(most_sums + error, draw.u * least_sums[fewest - 1], side="right")
    last = np.searchsorted(least_sums - error, draw.u * most_sums[most - 1], side="right")
    return int(first), int(min(last, most - 1))


def _weights(differences: Array, temperature: float, direction: int) -> Array:
    """The weight of each rank, with its whole error added in one `direction`. The largest weighs exactly 1."""
    exponents = np.minimum(differences, 0) / temperature
    error = np.where(exponents < 0, 4 * FLOAT32.computed * (2 - exponents), 0)
    weights: Array = np.exp(np.minimum(exponents + direction * error, 0))
    weights[0] = 1
    return weights


def sum_error(weights: Array) -> float:
    """The error of any sum of `weights`, of which the largest is 1, in float32 or in fixed point."""
    total = weights.sum()
    below_the_last_bit = weights[weights < 2 * FLOAT32.computed * total].sum()
    cut_to_fixed_point = np.minimum(weights, _FIXED_POINT_STEP).sum()
    terms = int(np.count_nonzero(weights > UNDERFLOW["float32"]))
    # Weights that are nearly equal all round the same way, so their errors are no random walk. Measure that drift.
    drift = np.abs(np.cumsum(weights, dtype=np.float32) - np.cumsum(weights)).max()
    return float(FLOAT32.summed(terms) * total + max(below_the_last_bit, 2 * drift) + cut_to_fixed_point)
