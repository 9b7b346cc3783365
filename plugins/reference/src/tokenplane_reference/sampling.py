"""What `Sample`, `LogProbabilities` and `Scatter` compute, one row at a time."""

import numpy as np

from tokenplane import Array, Buffer, kernels
from tokenplane_reference.storage import array_of

_LARGEST = np.finfo(np.float32).max


def sample(k: kernels.Sample) -> None:
    for row in _live_rows(k):
        logits = array_of(k.x)[row].astype(np.float32)
        token = _draw(k, row, _edit(k, row, logits)) if np.isfinite(logits).all() else -1
        array_of(k.out)[row] = token
        counts = _table_row(k.counts, k.count_rows, row)
        if token >= 0 and counts is not None and k.recent is None:
            counts[token] += 2


def log_probabilities(k: kernels.LogProbabilities) -> None:
    for row in _live_rows(k):
        wanted, token = array_of(k.wanted)[row], array_of(k.tokens)[row]
        if wanted < 0:
            continue
        logits = array_of(k.x)[row].astype(np.float64)
        if not (np.isfinite(logits).all() and 0 <= token < len(logits)):
            array_of(k.columns)[row, 0] = -1
            continue
        columns = [token, *_ranked(logits)[:wanted]] if wanted else [token]
        shifted = logits - logits.max()
        array_of(k.columns)[row, : len(columns)] = columns
        array_of(k.out)[row, : len(columns)] = shifted[columns] - np.log(np.exp(shifted).sum())


def scatter(k: kernels.Scatter) -> None:
    out = array_of(k.out)
    indices, values = array_of(k.updates).T
    valid = (indices >= 0) & (indices < out.size)
    if k.source is not None:
        valid &= (values >= 0) & (values < k.source.shape[0])
        values = array_of(k.source).take(values, mode="clip")
    if (bounds := k.out.spec.bounds) is not None:
        valid &= (values >= bounds[0]) & (values <= bounds[-1])
    out.flat[indices[valid]] = values[valid]


def _edit(k: kernels.Sample, row: int, logits: Array) -> Array:
    """Apply the penalties and the bias. A column that the mask forbids becomes minus infinity."""
    repetition, presence, frequency = array_of(k.settings)[row, 3:]
    if (counts := _table_row(k.counts, k.count_rows, row)) is not None:
        times = counts // 2
        if k.recent is not None:
            recent = array_of(k.recent)[row]
            np.add.at(times, recent[recent >= 0], 1)
        penalised = np.where(logits > 0, logits / repetition, logits * repetition)
        logits = np.where((counts != 0) | (times > 0), penalised, logits)
        logits = np.where(times > 0, logits - (presence + frequency * times.astype(np.float32)), logits)
    if (biases := _table_row(k.biases, k.bias_rows, row)) is not None:
        logits = logits + biases
    logits = logits.clip(-_LARGEST, _LARGEST)
    if (mask := _table_row(k.masks, k.mask_rows, row)) is not None:
        allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
        logits = np.where(allowed, logits, -np.inf)
    return logits


def _draw(k: kernels.Sample, row: int, logits: Array) -> int:
    temperature, top_p, min_p = array_of(k.settings)[row, :3].tolist()
    if logits.max() == -np.inf:
        return -1
    if not temperature:
        return int(logits.argmax())
    columns = _ranked(logits)[: array_of(k.top_k)[row] or None]
    weights = np.exp((logits[columns].astype(np.float64) - logits.max()) / temperature)
    sums = np.cumsum(weights)
    kept = min(int(np.searchsorted(sums, top_p * sums[-1])) + 1, int(np.count_nonzero(weights >= min_p)))
    return int(columns[np.searchsorted(sums, _uniform(k, row) * sums[kept - 1], side="right")])


def _uniform(k: kernels.Sample, row: int) -> float:
    low, high = array_of(k.keys)[row].view(np.uint32).tolist()
    bits: int = (low + (high << 32) + int(array_of(k.counters)[row]) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    bits ^= bits >> 31
    return (bits >> 32) / 2**32


def _ranked(logits: Array) -> Array:
    return np.argsort(-logits, kind="stable")


def _table_row(table: Buffer | None, table_rows: Buffer | None, row: int) -> Array | None:
    if table is None or table_rows is None or array_of(table_rows)[row] < 0:
        return None
    found: Array = array_of(table)[array_of(table_rows)[row]]
    return found


def _live_rows(k: kernels.RowKernel) -> range:
    return range(k.out.shape[0] if k.live is None else array_of(k.live)[0])
