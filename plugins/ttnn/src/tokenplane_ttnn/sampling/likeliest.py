"""The kernels that list a row's likeliest columns: `TopK` and `LogProbabilities`."""

import math

import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.sampling.folding import Fold, as_float32, folds, store, weights_of
from tokenplane_ttnn.sampling.inputs import contents, live_rows
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form, Rows

# A padding row's temperature may be 0.
_RECIPROCALS = Form(
    "float32", True, lambda numbers, start, stop: 1 / np.fmax(numbers[None, start:stop, None, None], 1e-30)
)


def top_k(chip: Chip, k: kernels.TopK) -> None:
    columns, probabilities = zip(*(_candidates(fold, k) for fold in folds(chip, k.x)), strict=True)
    store(k.out, columns)
    store(k.probabilities, probabilities)


def log_probabilities(chip: Chip, k: kernels.LogProbabilities) -> None:
    """The likeliest columns are found only if a live row wants any, or if a launch with no live row warms up."""
    wanted = contents(k.wanted)[live_rows(k)]
    lists = k.out.shape[1] > 1 and (not len(wanted) or wanted.max() > 0)
    columns, scores = zip(*(_scores(fold, k, lists=lists) for fold in folds(chip, k.x)), strict=True)
    store(k.columns, columns)
    store(k.out, scores)


def _candidates(fold: Fold, k: kernels.TopK) -> tuple[Tensor, Tensor]:
    logits = fold.sortable(fold.logits(k.x))
    values, columns = largest(fold, logits, k.out.shape[1])
    logits = as_float32(logits)
    peak = fold.max(logits)
    scale = k.temperatures.handle.form(_RECIPROCALS, fold.group.start, fold.group.stop)
    total = fold.sum(weights_of(logits, peak, scale))

    peak, scale, total = map(fold.unfolded, (peak, scale, total))
    return ttnn.where(ttnn.isfinite(peak), columns, -1.0), ttnn.divide(weights_of(values, peak, scale), total)


def _scores(fold: Fold, k: kernels.LogProbabilities, *, lists: bool) -> tuple[Tensor, Tensor]:
    """The columns and their log-probabilities. Unless it `lists` the likeliest, only the token's are defined."""
    sortable = fold.sortable(fold.logits(k.x))
    logits = as_float32(sortable)
    peak = fold.max(logits)
    log_total = ttnn.log(fold.sum(ttnn.exp(ttnn.subtract(logits, peak))))

    tokens = _per_row(fold, k.tokens)
    own_value = fold.max(ttnn.where(ttnn.eq(fold.columns(), tokens), logits, -math.inf))
    own_column = ttnn.where(ttnn.multiply(ttnn.isfinite(peak), ttnn.isfinite(own_value)), tokens, -1.0)

    chip, size = fold.chip, k.out.shape[1]
    shape = (1, 1, fold.rows, size)
    is_first = chip.constant(Format(shape, "float32"), _is_first, fold.rows, size)
    values = columns = chip.constant(Format(shape, "float32"), np.zeros, shape)
    if lists:
        # A lookup makes room for the token. A join of partial tiles would take both sides out of tiles and back.
        previous = chip.constant(Format(shape, "uint32"), _previous_places, fold.rows, size)
        values, columns = (ttnn.gather(part, 3, previous) for part in largest(fold, sortable, size - 1))
    values = ttnn.where(is_first, fold.unfolded(own_value), values)
    columns = ttnn.where(is_first, fold.unfolded(own_column), columns)
    return columns, ttnn.subtract(ttnn.subtract(values, fold.unfolded(peak)), fold.unfolded(log_total))


def largest(fold: Fold, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest values of each row and their columns, both as float32 [1, 1, rows, count].

    `topk` would give a whole vocabulary to one core. So it first takes the best of each line, on many cores. Both
    rounds are stable, and the lines stay in order, so equal values come out by column.
    """
    per_line = min(count, fold.line_width)
    values, places = ttnn.topk(logits, per_line, dim=-1, stable=True)
    starts = fold.chip.constant(Format((1, 1, fold.lines, 1), "float32"), np.arange, 0, fold.size, fold.line_width)
    columns = ttnn.add(ttnn.typecast(places, ttnn.float32), starts)

    candidates = (1, 1, fold.rows, fold.lines * per_line)
    values, places = ttnn.topk(ttnn.reshape(values, candidates), count, dim=-1, stable=True)
    return as_float32(values), ttnn.gather(ttnn.reshape(columns, candidates), 3, places)


def _per_row(fold: Fold, tokens: Buffer) -> Tensor:
    """The tokens as float32. One that this rounds is no column, before or after."""
    if not isinstance(tokens.handle, Rows):
        return fold.per_row(contents(tokens)[fold.group])
    return ttnn.reshape(ttnn.typecast(fold.rows_of(tokens), ttnn.float32), (1, fold.rows, 1, 1))


def _is_first(rows: int, size: int) -> Array:
    return np.tile(np.arange(size) == 0, (rows, 1))


def _previous_places(rows: int, size: int) -> Array:
    return np.tile(np.maximum(np.arange(size) - 1, 0), (rows, 1))
