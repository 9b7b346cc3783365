"""Finds the matrices whose range float16 cannot hold, either as their dtype or as that of their scales."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.tensors import Weight, row_chunks

_FLOAT16_MAX = 65504.0
_TINY = 2.0**-12
"""Under this, weights and their scales are so far among float16's subnormal numbers that they lose most bits."""
_LARGE_IN_A_MATRIX, _LARGE_IN_A_NORM = 2.0**6, 2.0**10
"""Training leaves no weights this large, so one that is must be making up for tiny ones elsewhere in its layer."""
_LAYER = re.compile(r"layers\.\d+\.")


class _Range(NamedTuple):
    largest: float
    weakest_channel: float
    """The least of the rows' and columns' largest magnitudes. A row or column of zeros does not count."""


def outside_float16(tensors: Mapping[str, Weight]) -> set[str]:
    """Name the matrices of each layer that needs a wider range than float16's. Quantised ones are not examined."""
    layers: dict[str, dict[str, Weight]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not tensor.format:
            layer = _LAYER.search(name)
            layers[layer[0] if layer else ""][name] = tensor
    outside: set[str] = set()
    for members in layers.values():
        if not _layer_fits(members):
            outside.update(name for name, tensor in members.items() if tensor.is_matrix)
    return outside


def _layer_fits(tensors: Mapping[str, Weight]) -> bool:
    matrices = [_range(tensor.load()) for tensor in set(tensors.values()) if tensor.is_matrix]
    if any(0 < matrix.largest < _TINY or matrix.largest > _FLOAT16_MAX for matrix in matrices):
        return False
    # Trained models have dead channels. Losing one does no harm, unless another weight scales it back up.
    if not any(matrix.weakest_channel < _TINY for matrix in matrices):
        return True
    if any(matrix.largest > _LARGE_IN_A_MATRIX for matrix in matrices):
        return False
    norms = [tensor.load() for name, tensor in tensors.items() if name.endswith("norm.weight")]
    return not any(np.abs(norm.astype(np.float64)).max() > _LARGE_IN_A_NORM for norm in norms)


def _range(matrix: Array) -> _Range:
    # Without their signs, floats are ordered as their bits are, and NumPy compares integers much faster than halves.
    bits = matrix.view(f"u{matrix.itemsize}")
    without_sign = bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    of_rows, of_columns = np.zeros(bits.shape[0], bits.dtype), np.zeros(bits.shape[1], bits.dtype)
    for rows in row_chunks(bits.shape):
        magnitudes = bits[rows] & without_sign
        of_rows[rows] = magnitudes.max(axis=1)
        np.maximum(of_columns, magnitudes.max(axis=0), out=of_columns)
    peaks = np.concatenate([of_rows, of_columns]).view(matrix.dtype).astype(np.float64)
    return _Range(largest=float(peaks.max()), weakest_channel=float(peaks[peaks > 0].min(initial=np.inf)))
