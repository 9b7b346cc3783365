"""A router's choice of experts in float64, and whether the declared precision could change that choice."""

from typing import NamedTuple

import numpy as np

from tokenplane import Array, kernels
from tokenplane_conformance.oracle.estimate import State
from tokenplane_conformance.oracle.precision import UNDERFLOW, Precision


class Choice(NamedTuple):
    """What some rows choose. The first three are [rows, experts]."""

    is_chosen: Array
    weights: Array
    slack: Array
    """Of the weights."""
    is_clear: Array
    """[rows]. False where the logits are not finite, or so nearly tied that a backend may rightly choose otherwise."""


def route(routing: kernels.Routing, logits: Array, logits_slack: Array, state: State, precision: Precision) -> Choice:
    """The choice for those logits. `state` gives the routing's constants."""
    scores, own_error, shared_error = _scores(routing, logits, logits_slack, precision)
    merits, error = scores, scores * own_error + UNDERFLOW[precision.activation_dtype]
    if routing.choice_bias is not None:  # A factor that all scores share matters only beside a bias.
        merits = scores + state[routing.choice_bias][:][0]
        error = error + scores * shared_error + 2 * precision.computed * np.abs(merits)
    # Two experts tie only if a backend computes both from the same bits. NaN equals nothing.
    inputs = np.where(logits_slack == 0, logits, np.nan)

    is_allowed, may_be_dropped = _allowed_by_groups(routing, merits, error, inputs, precision)
    is_chosen, is_contested = _largest(np.where(is_allowed, merits, -np.inf), error, inputs, routing.top_k)
    is_unclear = is_contested | (is_chosen & may_be_dropped) | ~np.isfinite(logits + logits_slack)

    weights, relative = np.where(is_chosen, scores, 0), own_error
    if routing.normalize:
        weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-20)
        relative = relative + (weights * own_error).sum(axis=1, keepdims=True) + precision.summed(routing.top_k) / 2
    else:
        relative = relative + shared_error
    slack = weights * (relative + 2 * max(precision.computed, precision.stored)) + UNDERFLOW[precision.activation_dtype]
    if routing.scales is not None:
        scales, _ = state[routing.scales][:]
        weights, slack = weights * scales, slack * np.abs(scales)
    return Choice(is_chosen, weights, slack, ~is_unclear.any(axis=1))


def _scores(
    routing: kernels.Routing, logits: Array, logits_slack: Array, precision: Precision
) -> tuple[Array, Array, Array]:
    """The scores, the relative error of each, and the relative error that all of a row's scores share."""
    if routing.scoring == "sigmoid":
        scores = 1 / (1 + np.exp(-logits))
        exponent_error = (1 - scores) * (2 * precision.computed * np.abs(logits) + logits_slack)
        return scores, exponent_error + 4 * precision.computed + precision.stored, np.zeros((len(logits), 1))
    exponents = logits - logits.max(axis=1, keepdims=True)
    scores = np.exp(exponents)
    scores /= scores.sum(axis=1, keepdims=True)
    own = precision.computed * (2 * np.abs(exponents) + 4) + precision.stored + logits_slack
    return scores, own, (scores * own).sum(axis=1, keepdims=True) + precision.summed(logits.shape[1])


def _allowed_by_groups(
    routing: kernels.Routing, merits: Array, error: Array, inputs: Array, precision: Precision
) -> tuple[Array, Array]:
    """The experts whose group may be among the best, and those of them whose group may also not be."""
    if routing.top_groups == routing.groups:
        return np.ones(merits.shape, bool), np.zeros(merits.shape, bool)
    size = merits.shape[1] // routing.groups
    by_group = (len(merits), routing.groups, size)
    best_two = np.argsort(merits.reshape(by_group), axis=2)[..., -2:]
    ranks, rank_error, rank_inputs = (
        np.take_along_axis(array.reshape(by_group), best_two, axis=2).sum(axis=2) for array in (merits, error, inputs)
    )
    rank_error += precision.computed * np.abs(ranks)
    is_kept, is_contested = _largest(ranks, rank_error, rank_inputs, routing.top_groups)
    return (is_kept | is_contested).repeat(size, axis=1), is_contested.repeat(size, axis=1)


def _largest(values: Array, error: Array, inputs: Array, count: int) -> tuple[Array, Array]:
    """Which are the `count` largest values of each row, and which values their errors could move in or out.

    Equal values from equal `inputs` are a tie, which no error changes and the lower column wins.
    """
    order = np.argsort(-values, axis=1, kind="stable")
    is_in = np.zeros(values.shape, bool)
    np.put_along_axis(is_in, order[:, :count], True, axis=1)
    last = order[:, count - 1 : count]
    is_tied = (values == np.take_along_axis(values, last, 1)) & (inputs == np.take_along_axis(inputs, last, 1))
    low, high = values - error, values + error

    def highest(among: Array) -> Array:
        return np.asarray(np.where(among, high, -np.inf).max(axis=1, keepdims=True))

    def lowest(among: Array) -> Array:
        return np.asarray(np.where(among, low, np.inf).min(axis=1, keepdims=True))

    may_leave = low <= np.where(is_tied, highest(~is_in & ~is_tied), highest(~is_in))
    may_enter = high >= np.where(is_tied, lowest(is_in & ~is_tied), lowest(is_in))
    return is_in, np.where(is_in, may_leave, may_enter)
