"""A mixture of experts in float64, one expert at a time. A row whose choice is not clear is left undefined."""

import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_conformance.oracle.dense import FUNCTIONS, activated, live_rows, multiplied, product, with_bias
from tokenplane_conformance.oracle.estimate import Results, State, Values, computed
from tokenplane_conformance.oracle.precision import UNDERFLOW, Precision
from tokenplane_conformance.oracle.routing import route


def experts(k: kernels.Experts, state: State, precision: Precision) -> Results:
    live = live_rows(k, state)
    x, x_slack = state[k.x][live]
    choice = route(k.routing, *state[k.routing.logits][live], state, precision)
    is_defined = choice.is_clear & np.isfinite(x + x_slack).all(axis=1)
    is_used = choice.is_chosen[:, k.held.start : k.held.stop] & is_defined[:, None]

    out, slack = np.zeros((2, *x.shape))
    # An expert's output, and its product with the routing's weight, may each pass through an activation.
    relative = 2 * precision.stored + precision.summed(k.routing.top_k) / 2
    if k.down.spec.shard_axis is not None:
        relative += precision.summed_over_chips(min(precision.tensor_parallel_size, k.routing.top_k))
    for index in np.flatnonzero(is_used.any(axis=0)).tolist():
        rows, expert = np.flatnonzero(is_used[:, index]), k.held[index]
        weight = choice.weights[rows, expert, None], choice.slack[rows, expert, None]
        term, error = multiplied(_mlp(k, index, (x[rows], x_slack[rows]), state, precision), weight, precision)
        out[rows] += term
        slack[rows] += error + relative * np.abs(term) + UNDERFLOW[precision.activation_dtype]
    out[~is_defined] = np.nan
    return {k.out: computed(k.out, out, slack)}


def _mlp(k: kernels.Experts, index: int, x: Values, state: State, precision: Precision) -> Values:
    """The output of the expert that is at `index` in the matrices."""

    def project(inputs: Values, matrix: Buffer, bias: Buffer | None) -> Values:
        outputs = matrix.shape[0] // len(k.held)
        own = slice(index * outputs, (index + 1) * outputs)
        y = product(inputs, state[matrix].part(own), matrix.spec, outputs, precision)
        return y if bias is None else with_bias(y, state[bias][own][0], inputs[0], precision)

    def stored(values: Values) -> Values:
        value, slack = values
        return value, slack + 2 * precision.stored * np.abs(value) + UNDERFLOW[precision.activation_dtype]

    up = stored(project(x, k.up, k.up_bias))
    if k.gate is None:
        hidden = activated(k.function, up, precision)
    else:
        gate = stored(project(x, k.gate, k.gate_bias))
        if k.clamp is None:
            gate = activated(k.function, gate, precision)
        else:
            gate, up = _clamped(k.clamp, gate, up, precision)
        hidden = multiplied(stored(gate), up, precision)
    return project(stored(hidden), k.down, k.down_bias)


def _clamped(clamp: kernels.ClampedGate, gate: Values, up: Values, precision: Precision) -> tuple[Values, Values]:
    """The two factors of `hidden`."""
    g, g_slack = _clipped(gate, -np.inf, clamp.limit, precision)
    u, u_slack = _clipped(up, -clamp.limit, clamp.limit, precision)
    # g * sigmoid(alpha * g) is silu(alpha * g) / alpha.
    scaled_slack = clamp.alpha * (g_slack + 2 * precision.stored * np.abs(g))
    _, slack = activated("silu", (clamp.alpha * g, scaled_slack), precision)
    left = g * FUNCTIONS["sigmoid"](clamp.alpha * g), slack / clamp.alpha
    return left, (u + 1, u_slack + 2 * precision.stored * np.abs(u + 1))


def _clipped(values: Values, least: float, most: float, precision: Precision) -> Values:
    """Past a limit a value has only the error of that limit, which may be rounded to an activation."""
    value, slack = values
    clipped: Array = value.clip(least, most)
    moved = np.maximum((value + slack).clip(least, most) - clipped, clipped - (value - slack).clip(least, most))
    return clipped, moved + precision.stored * np.abs(clipped)
