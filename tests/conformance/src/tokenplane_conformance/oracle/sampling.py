"""`Sample`, `LogProbabilities` and `Scatter` in float64. They are held to float32, whatever a backend declares."""

import math

import attrs
import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_conformance.oracle.dense import largest_columns, live_rows
from tokenplane_conformance.oracle.drawing import Draw, drawable, sum_error, uniforms
from tokenplane_conformance.oracle.estimate import Estimate, Results, State, Values, placed
from tokenplane_conformance.oracle.precision import FLOAT32, LARGEST, Precision

_ROUNDOFF = FLOAT32.computed


def sample(k: kernels.Sample, state: State, precision: Precision) -> Results:
    right = [_right_columns(k, state, row) for row in _live(k, state)]
    out = placed(k.out, np.array([columns[len(columns) // 2] for columns in right], np.float64), 0.0)
    return {k.out: attrs.evolve(out, choices={row: columns for row, columns in enumerate(right) if len(columns) > 1})}


def counted(k: kernels.Sample, state: State, precision: Precision) -> Results:
    """`counts` after the draws, which are now in `state`. Where a draw is still in doubt, so are its counts."""
    if k.counts is None or k.count_rows is None:
        return {}
    if k.recent is not None:
        return {k.counts: state[k.counts]}
    before, out = state[k.counts], state[k.out]
    counts, slack = before.value.copy(), before.slack.copy()
    for row in _live(k, state):
        own, token = state[k.count_rows].value[row], int(out.value[row])
        if own >= 0 and row in out.choices:
            slack[before.locate(own), out.choices[row]] += 2
        elif own >= 0 and token >= 0:
            counts[before.locate(own), token] += 2
    return {k.counts: Estimate(counts, slack, rows=before.rows)}


def log_probabilities(k: kernels.LogProbabilities, state: State, precision: Precision) -> Results:
    out, columns = (Estimate(np.full(k.out.shape, np.nan), np.full(k.out.shape, np.inf)) for _ in range(2))
    for row in _live(k, state):
        (x, _), token, wanted = state[k.x][row], int(state[k.tokens].value[row]), int(state[k.wanted].value[row])
        if wanted < 0:
            continue
        if not (np.isfinite(x).all() and 0 <= token < len(x)):
            columns.value[row, 0], columns.slack[row, 0] = -1, 0
            continue
        chosen, filled = np.append(token, largest_columns(x, wanted)), np.s_[row, : 1 + wanted]
        columns.value[filled], columns.slack[filled] = chosen, 0
        out.value[filled], out.slack[filled] = _log_softmax(x, chosen)
    return {k.columns: columns, k.out: out}


def scatter(k: kernels.Scatter, state: State, precision: Precision) -> Results:
    before, bounds = state[k.out], k.out.spec.bounds
    out, slack = before.value.copy(), before.slack.copy()
    for index, value in state[k.updates].value.tolist():
        if not 0 <= index < math.prod(k.out.shape):
            continue
        row, *column = np.unravel_index(index, k.out.shape)
        place, is_known = (before.locate(row), *column), True
        if k.source is not None:
            if not 0 <= value < k.source.shape[0]:
                continue
            source = state[k.source]
            is_known = source.slack[value] == 0 and value not in source.choices
            value = int(source.value[value]) if is_known else 0
        if not is_known:
            slack[place] = np.inf
        elif bounds is None or value in bounds:
            out[place], slack[place] = value, 0
    return {k.out: Estimate(out, slack, rows=before.rows)}


def describe_row(k: kernels.Sample, state: State, row: int) -> str:
    """A line that gives what decided a row's draw."""
    settings = _draw(k, state, row)._asdict()
    if _table_row(k.counts, k.count_rows, state, row) is not None:
        settings.update(zip(("repetition", "presence", "frequency"), state[k.settings].value[row, 3:], strict=True))
    found = ", ".join(f"{name}={value:.10g}" for name, value in settings.items())
    return f"row {row}: {found}; right columns: {np.array2string(_right_columns(k, state, row), threshold=8)}"


def _right_columns(k: kernels.Sample, state: State, row: int) -> Array:
    x, _ = state[k.x][row]
    allowed = np.arange(len(x))
    if (mask := _table_row(k.masks, k.mask_rows, state, row)) is not None:
        allowed = allowed[mask[allowed // 32] >> allowed % 32 & 1 == 1]
    if not (np.isfinite(x).all() and len(allowed)):
        return np.array([-1])
    with np.errstate(over="ignore", invalid="ignore"):
        value, slack = _edited(k, state, row, x)
    return np.asarray(allowed[drawable((value[allowed], slack[allowed]), _draw(k, state, row))])


def _draw(k: kernels.Sample, state: State, row: int) -> Draw:
    temperature, top_p, min_p = state[k.settings].value[row, :3].tolist()
    (u,) = uniforms(state[k.keys].value[[row]], state[k.counters].value[[row]])
    return Draw(temperature, int(state[k.top_k].value[row]), top_p, min_p, u)


def _edited(k: kernels.Sample, state: State, row: int, x: Array) -> Values:
    """The logits after the penalties and the bias. One that float32 computes in only one way has no slack."""
    slack = np.zeros(len(x))
    if (counts := _table_row(k.counts, k.count_rows, state, row)) is not None:
        times = counts.astype(np.int64) >> 1
        if k.recent is not None:
            recent = state[k.recent].value[row]
            times += np.bincount(recent[recent >= 0], minlength=len(x))
        held = np.flatnonzero((times > 0) | (counts & 1 == 1))
        x[held], slack[held] = _penalised(x[held], times[held], *state[k.settings].value[row, 3:].tolist())
    if (bias := _table_row(k.biases, k.bias_rows, state, row)) is not None:
        x = np.where(slack == 0, _rounded(x + bias), x + bias)
        slack = np.where(slack == 0, 0, slack + _ROUNDOFF * np.abs(x))
    largest = LARGEST["float32"]
    return x.clip(-largest, largest), np.where(np.abs(x) - slack > largest, 0, slack)


def _penalised(x: Array, times: Array, repetition: float, presence: float, frequency: float) -> Values:
    """A quotient may be a product with the reciprocal, and a product may be fused with the sum that follows it."""
    scaled = np.where(x > 0, x / repetition, x * repetition)
    scaled = np.where(np.isinf(_rounded(scaled)), _rounded(scaled), scaled)
    once, each_time = presence * (times > 0), frequency * times
    value = scaled - (once + each_time)
    steps = (scaled, each_time, once + each_time, value)
    is_exact = np.all([_rounded(step) == step for step in steps], axis=0) & (_rounded(repetition**-1) * repetition == 1)
    is_exact |= np.isinf(scaled)
    return value, np.where(is_exact, 0, _ROUNDOFF * (5 * np.abs(scaled) + 3 * (np.abs(once) + np.abs(each_time))))


def _log_softmax(x: Array, columns: Array) -> Values:
    peak = x.max()
    weights = np.exp(x - peak)
    total = weights.sum()
    value = x[columns] - peak - np.log(total)
    # An exponent's error is relative to its size. The peak may be added to the logarithm before they are subtracted.
    exponent_size = (weights * (peak - x)).sum() / total + min(abs(peak), 64)
    slack = sum_error(weights) / total + 4 * _ROUNDOFF * (2 + exponent_size + np.abs(value))
    overflows = np.isinf(_rounded(value))
    return np.where(overflows, -np.inf, value), np.where(overflows, 0, slack)


def _rounded(value: Array | float) -> Array:
    return np.asarray(value).astype(np.float32).astype(np.float64)


def _table_row(table: Buffer | None, table_rows: Buffer | None, state: State, row: int) -> Array | None:
    if table is None or table_rows is None or (own := state[table_rows].value[row]) < 0:
        return None
    return np.asarray(state[table].value[state[table].locate(own)])


def _live(k: kernels.RowKernel, state: State) -> range:
    return range(k.out.shape[0])[live_rows(k, state)]
