"""The cuts and the draw over a whole row, for the rows that their candidates do not decide."""

import numpy as np

from tokenplane import Array
from tokenplane_ttnn.sampling.candidates import Draws
from tokenplane_ttnn.sampling.folding import Fold, as_float32, joined_rows, weights_of
from tokenplane_ttnn.sampling.ranking import Ranking
from tokenplane_ttnn.sdk import Tensor, ttnn

_MOST_ALONE = 2
_TOGETHER = 8
"""Up to `_MOST_ALONE` rows are searched one by one, and more rows so many at a time. Each size is compiled."""
_LARGEST_DRAW = 1 - 2.0**-23
"""Its product with a sum is less than that sum, however the chip rounds."""
_SMALLEST_SHARE = 1e-30
"""The chip may flush a smaller `top_p` to 0. This keeps the same one column."""
_UNREACHABLE = 2.0**30
"""As `top_k` or `top_p`, it cuts nothing."""


def drawn(fold: Fold, logits: Tensor, rows: Array, draws: Draws) -> Array:
    """The column that each of `rows` draws."""
    size = 1 if len(rows) <= _MOST_ALONE else min(_TOGETHER, fold.rows)
    # A short group repeats its rows, up to a size that is compiled.
    groups = [np.resize(rows[start : start + size], size) for start in range(0, len(rows), size)]
    results = [_search(fold, logits, group, draws.of(group), warms_up=False) for group in groups]
    return np.concatenate([fold.download(result)[:, 0] for result in results])[: len(rows)]


def warm_up(fold: Fold, logits: Tensor, draws: Draws) -> None:
    """Compile all that `drawn` may run."""
    for row in range(fold.rows):
        fold.row(logits, row)
    for size in {1, min(_TOGETHER, fold.rows)}:
        group = np.arange(size)
        _search(fold, logits, group, draws.of(group), warms_up=True)


def _search(batch: Fold, batch_logits: Tensor, rows: Array, draws: Draws, *, warms_up: bool) -> Tensor:
    """Each cut sets the weights of the columns that it drops to 0. The draw is among the rest."""
    fold = Fold(batch.chip, slice(0, len(rows)), batch.width)
    logits = as_float32(joined_rows([batch.row(batch_logits, row) for row in rows.tolist()]))
    significant_bits = 16 if batch_logits.dtype == ttnn.bfloat16 else 32
    ranking = Ranking(fold, logits, significant_bits, warms_up=warms_up)
    weights = weights_of(logits, fold.max(logits), fold.per_row(1 / draws.temperature))

    has_top_k, has_top_p = draws.top_k < fold.width, draws.top_p < 1
    if warms_up or has_top_k.any():
        weights = ttnn.multiply(weights, ranking.first(fold.per_row(np.where(has_top_k, draws.top_k, _UNREACHABLE))))
    if warms_up or has_top_p.any():
        share = np.where(has_top_p, np.maximum(draws.top_p, _SMALLEST_SHARE), _UNREACHABLE)
        goal = ttnn.multiply(fold.sum(weights), fold.per_row(share))
        weights = ttnn.multiply(weights, ranking.reaching(weights, goal))
    if warms_up or draws.min_p.any():
        weights = ttnn.multiply(weights, ttnn.ge(weights, fold.per_row(draws.min_p)))
    goal = ttnn.multiply(fold.sum(weights), fold.per_row(np.minimum(draws.uniform, _LARGEST_DRAW)))
    return fold.unfolded(ranking.passing(weights, goal))
