"""The row-by-row kernels in float64. Each slack is the input's, carried forward, plus the kernel's own."""

import math
from collections.abc import Callable

import numpy as np

from tokenplane import Array, BufferSpec, kernels
from tokenplane_conformance.oracle.estimate import Estimate, Results, State, Values, computed, conversion_slack, placed
from tokenplane_conformance.oracle.precision import UNDERFLOW, Precision

_CHUNK_ELEMENTS = 1 << 17  # How much of a weight, and of its product, is worked on at one time.

_erf = np.vectorize(math.erf, otypes=[np.float64])
FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def live_rows(k: kernels.RowKernel, state: State) -> slice:
    return slice(None if k.live is None else int(state[k.live].value[0]))


def embedding(k: kernels.Embedding, state: State, precision: Precision) -> Results:
    table, ids = state[k.table], state[k.ids].value[live_rows(k, state)]
    rows, _ = table[table.locate(ids)]
    if table.reach is not None:
        return {k.out: computed(k.out, rows, 2 * precision.stored * table.reach[ids])}
    return {k.out: placed(k.out, rows, conversion_slack(k.out, rows))}


def gather(k: kernels.Gather, state: State, precision: Precision) -> Results:
    x, indices = state[k.x], state[k.indices].value[live_rows(k, state)]
    rows, slack = x[x.locate(indices)]
    return {k.out: placed(k.out, rows, slack + conversion_slack(k.out, rows))}


def rms_norm(k: kernels.RmsNorm, state: State, precision: Precision) -> Results:
    (weight, _), (size,), width = state[k.weight][:], k.weight.shape, k.x.shape[1]
    x, x_slack = (array.reshape(-1, size) for array in state[k.x][live_rows(k, state)])
    square = (x * x).mean(axis=1, keepdims=True) + k.eps
    y = x / np.sqrt(square) * weight
    # The normed value may pass through an activation before it is scaled, as it does in transformers.
    relative = precision.summed_rows(x) / 2 + precision.stored + (np.abs(x) * x_slack).mean(1, keepdims=True) / square
    slack = np.abs(y) * relative + x_slack * np.abs(weight) / np.sqrt(square)
    return {k.out: computed(k.out, y.reshape(-1, width), slack.reshape(-1, width))}


def layer_norm(k: kernels.LayerNorm, state: State, precision: Precision) -> Results:
    (x, x_slack), (weight, _), width = state[k.x][live_rows(k, state)], state[k.weight][:], k.x.shape[1]
    mean = x.mean(axis=1, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(axis=1, keepdims=True) + k.eps
    y = centred / np.sqrt(variance) * weight

    # The mean, the centred value and the normed one may each pass through an activation.
    partial_sums = np.abs(mean) + 2 * np.linalg.norm(x, axis=1, keepdims=True) / width
    mean_slack = precision.summed_rows(x) * partial_sums + precision.stored * np.abs(mean)
    centred_slack = mean_slack + x_slack.mean(axis=1, keepdims=True) + x_slack + precision.stored * np.abs(centred)
    # This grows with the mean. The error of mean(x ** 2) - mean(x) ** 2 grows with its square, which is not allowed.
    variance_slack = (centred_slack * (2 * np.abs(centred) + centred_slack)).mean(axis=1, keepdims=True)
    relative = (precision.summed_rows(centred) + variance_slack / variance) / 2 + precision.stored
    slack = np.abs(y) * relative + centred_slack * np.abs(weight) / np.sqrt(variance)
    if k.bias is not None:
        bias, _ = state[k.bias][:]
        y, slack = y + bias, slack + precision.stored * np.abs(y) + precision.computed * np.abs(bias)
    return {k.out: computed(k.out, y, slack)}


def linear(k: kernels.Linear, state: State, precision: Precision) -> Results:
    x = state[k.x][live_rows(k, state)]
    y = product(x, state[k.weight], k.weight.spec, k.weight.shape[0], precision)
    if k.bias is not None:
        y = with_bias(y, state[k.bias][:][0], x[0], precision)
    if k.weight.spec.shard_axis == 1:
        y = y[0], y[1] + _reduction_slack(k, x[0], state, precision)
    return {k.out: computed(k.out, *y)}


def _reduction_slack(k: kernels.Linear, x: Array, state: State, precision: Precision) -> Array:
    """What may be lost in adding up the chips' products, each of which is over its own columns."""
    chips = precision.tensor_parallel_size
    shards = zip(np.split(x, chips, axis=1), np.split(state[k.weight].value, chips, axis=1), strict=True)
    magnitude = np.sum([np.abs(inputs @ weight.astype(np.float64).T) for inputs, weight in shards], axis=0)
    if k.bias is not None:
        magnitude += np.abs(state[k.bias][:][0])
    return np.asarray(precision.summed_over_chips(chips) * magnitude)


def head_linear(k: kernels.HeadLinear, state: State, precision: Precision) -> Results:
    (x, x_slack), inputs, outputs = state[k.x][live_rows(k, state)], k.weight.shape[1], k.out.shape[1] // k.heads
    y, slack = np.empty((2, len(x), k.out.shape[1]))
    for head in range(k.heads):
        read, written = (slice(head * size, (head + 1) * size) for size in (inputs, outputs))
        own, weight = (x[:, read], x_slack[:, read]), state[k.weight].part(written)
        y[:, written], slack[:, written] = product(own, weight, k.weight.spec, outputs, precision)
    y[~np.isfinite(x + x_slack).all(axis=1)] = np.nan  # A head that is not finite may spoil the rest of its row.
    return {k.out: computed(k.out, y, slack)}


def product(values: Values, weight: Estimate, spec: BufferSpec, outputs: int, precision: Precision) -> Values:
    """`values @ weight.T`. The weight has `outputs` rows, which are all or some of a buffer of that `spec`."""
    (x, x_slack), inputs = values, spec.shape[1]
    format, bits = spec.quantization, precision.quantized_activation_bits
    if format and bits:
        x_slack = x_slack + 3 * _group_peaks(x, format.group_size, weight.orders) / (2 ** (bits - 1) - 1)
    # A weight may be converted to the activation dtype first, which is only lossy if it does not fit.
    converted = bool(format) or spec.dtype != precision.activation_dtype != "float32"
    y, slack = np.full((2, len(x), outputs), np.nan)
    summed = precision.summed_rows(x)
    x_squares, slack_squares = x * x, x_slack**2 if x_slack.any() else None
    step = max(1, _CHUNK_ELEMENTS // max(inputs, len(x)))
    for start in range(0, len(weight.value), step):
        part = slice(start, start + step)
        w = weight.value[part].astype(np.float64)
        # A scaled level and its offset may cancel, and each may be rounded or meet a rounded input.
        squares = np.square(w if weight.largest_terms is None else weight.largest_terms[part]).T
        sums, terms = x @ w.T, np.sqrt(x_squares @ squares)
        partial = terms if weight.reach is None else np.sqrt(x_squares @ weight.reach[part].astype(np.float64).T ** 2)
        error = summed * (np.abs(sums) + 2 * partial) + 4 * precision.stored * converted * terms
        if slack_squares is not None:
            error += np.sqrt(slack_squares @ squares) * (1 if format and bits else 2)
        columns = part if weight.rows is None else weight.rows[part]
        y[:, columns], slack[:, columns] = sums, error
    return y, slack


def _group_peaks(x: Array, size: int, orders: Array | None) -> Array:
    """For each input, the largest magnitude among those whose weights are stored in the same group."""
    (order,) = [slice(None)] if orders is None else orders
    groups = np.abs(x[:, order]).reshape(len(x), x.shape[1] // size, size)
    peaks = np.empty(x.shape)
    peaks[:, order] = groups.max(axis=2).repeat(size, axis=1)
    return peaks


def with_bias(sums: Values, bias: Array, x: Array, precision: Precision) -> Values:
    """Add a bias to the product of `x`. It may start each sum, or follow a rounding of it."""
    y, slack = sums
    return y + bias, slack + (2 * precision.stored * np.abs(y) + precision.summed_rows(x) * np.abs(bias))


def activation(k: kernels.Activation, state: State, precision: Precision) -> Results:
    return {k.out: computed(k.out, *activated(k.function, state[k.x][live_rows(k, state)], precision))}


def activated(name: str, values: Values, precision: Precision) -> Values:
    (x, x_slack), function = values, FUNCTIONS[name]
    y = function(x)
    carried = np.maximum(np.abs(function(x + x_slack) - y), np.abs(function(x - x_slack) - y))
    # The smooth functions are a gate from 0 to 1, which is only known to a few roundings of 1.
    gated = {"relu": np.zeros_like(x), "relu2": np.abs(y) / 8, "sigmoid": np.ones_like(x)}.get(name, np.abs(x))
    return y, carried + 8 * precision.computed * gated


def add(k: kernels.Add, state: State, precision: Precision) -> Results:
    (x, x_slack), (y, y_slack) = (state[buffer][live_rows(k, state)] for buffer in (k.x, k.y))
    return {k.out: computed(k.out, x + y, x_slack + y_slack + precision.computed * np.abs(x + y))}


def multiply(k: kernels.Multiply, state: State, precision: Precision) -> Results:
    x, y = (state[buffer][live_rows(k, state)] for buffer in (k.x, k.y))
    return {k.out: computed(k.out, *multiplied(x, y, precision))}


def multiplied(left: Values, right: Values, precision: Precision) -> Values:
    (x, x_slack), (y, y_slack) = left, right
    carried = x_slack * (np.abs(y) + y_slack) + y_slack * np.abs(x)
    return x * y, carried + precision.computed * np.abs(x * y)


def argmax(k: kernels.Argmax, state: State, precision: Precision) -> Results:
    x, _ = state[k.x][live_rows(k, state)]
    best = [np.flatnonzero(row == row.max())[0] if np.isfinite(row).all() else -1 for row in x]
    return {k.out: placed(k.out, np.array(best, np.float64), 0.0)}


def top_k(k: kernels.TopK, state: State, precision: Precision) -> Results:
    (x, _), (temperatures, _) = (state[buffer][live_rows(k, state)] for buffer in (k.x, k.temperatures))
    width, finite = x.shape[1], np.isfinite(x).all(axis=1, keepdims=True)
    columns = np.array([largest_columns(row, k.out.shape[1]) for row in x], int).reshape(len(x), k.out.shape[1])
    peak = x.max(axis=1, keepdims=True)
    exponents = np.where(finite, x - peak, np.nan) / temperatures[:, None]
    p = np.exp(exponents)
    p /= p.sum(axis=1, keepdims=True)
    # An exponent's error is relative to its size, and a sum may drop the terms that are below its last bit.
    exponent_size = np.minimum(np.abs(exponents), 1000) + np.minimum(np.abs(peak) / temperatures[:, None], 64)
    dropped = (p * (p < 2 * precision.computed)).sum(axis=1, keepdims=True)
    slack = p * (4 * precision.computed * exponent_size + precision.summed(width) + dropped)
    slack += 4 * UNDERFLOW[precision.accumulation_dtype]
    return {
        k.out: placed(k.out, np.where(finite, columns, -1).astype(np.float64), 0.0),
        k.probabilities: computed(k.probabilities, *(np.take_along_axis(a, columns, axis=1) for a in (p, slack))),
    }


def largest_columns(row: Array, count: int) -> Array:
    """The columns of the largest values, largest first and then by column. Only the candidates are sorted."""
    if not count:
        return np.zeros(0, int)
    candidates = np.flatnonzero(~(row < np.partition(row, -count)[-count]))
    return candidates[np.lexsort((candidates, -row[candidates]))][:count]
