"""Finds the matrices whose range float16 cannot hold, either as their dtype or as that of their scales."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.file_array import FileArray
from tokenplane_engine.checkpoints.tensors import Weight, row_chunks
from tokenplane_engine.checkpoints.threads import map_on_threads

_FLOAT16_MAX = 65504.0
_TINY = 2.0**-12
"""Under this, weights and their scales are so far among float16's subnormal numbers that they lose most bits."""
_LARGE_IN_A_MATRIX, _LARGE_IN_A_NORM = 2.0**6, 2.0**10
"""Training leaves no weights this large, so one that is must be making up for tiny ones elsewhere in its layer."""
_LAYER = re.compile(r"layers\.\d+\.")


def outside_float16(tensors: Mapping[str, Weight]) -> set[str]:
    """Name the matrices of each layer that needs a wider range than float16's. Quantised ones are not examined."""
    layers: dict[str, dict[str, Weight]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not tensor.format:
            layer = _LAYER.search(name)
            layers[layer[0] if layer else ""][name] = tensor
    peaks = _peaks([tensor for tensor in dict.fromkeys(tensors.values()) if tensor.is_matrix and not tensor.format])
    outside: set[str] = set()
    for members in layers.values():
        if not _layer_fits(members, peaks):
            outside.update(name for name, tensor in members.items() if tensor.is_matrix)
    return outside


def _peaks(matrices: Sequence[Weight]) -> dict[Weight, float]:
    """Return each matrix's largest magnitude. Threads share those that are read straight from a file."""

    def peak(matrix: Weight) -> float:
        return float(np.max([_largest(rows) for rows in matrix.row_runs()]))

    in_files = [matrix for matrix in matrices if isinstance(matrix.load, FileArray)]
    peaks = dict(zip(in_files, map_on_threads(peak, in_files), strict=True))
    return peaks | {matrix: peak(matrix) for matrix in matrices if matrix not in peaks}


def _layer_fits(tensors: Mapping[str, Weight], all_peaks: Mapping[Weight, float]) -> bool:
    matrices = [tensor for tensor in dict.fromkeys(tensors.values()) if tensor.is_matrix]
    peaks = [all_peaks[matrix] for matrix in matrices]
    if any(0 < peak < _TINY or peak > _FLOAT16_MAX for peak in peaks):
        return False
    # Trained models have dead channels. Losing one does no harm, unless another weight scales it back up.
    norms = [tensor for name, tensor in tensors.items() if name.endswith("norm.weight")]
    has_large_norm = any(np.abs(norm.load().astype(np.float64)).max() > _LARGE_IN_A_NORM for norm in norms)
    if not has_large_norm and not any(peak > _LARGE_IN_A_MATRIX for peak in peaks):
        return True
    return not any(_weakest_channel(matrix.load()) < _TINY for matrix in matrices)


def _largest(rows: Array) -> float:
    """Return the largest magnitude."""
    # Floats of one sign are ordered as their bits are, and NumPy compares integers much faster than halves.
    signed, unsigned = rows.view(f"i{rows.itemsize}"), rows.view(f"u{rows.itemsize}")
    bits = max(int(signed.max()), int(unsigned.max()) & np.iinfo(signed.dtype).max)
    return float(np.array(bits, signed.dtype).view(rows.dtype).astype(np.float64))


def _weakest_channel(matrix: Array) -> float:
    """Return the least of the rows' and columns' largest magnitudes. A row or column of zeros does not count."""
    bits = matrix.view(f"u{matrix.itemsize}")
    without_sign = bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    of_rows, of_columns = np.zeros(bits.shape[0], bits.dtype), np.zeros(bits.shape[1], bits.dtype)
    for rows in row_chunks(bits.shape):
        magnitudes = bits[rows] & without_sign
        of_rows[rows] = magnitudes.max(axis=1)
        np.maximum(of_columns, magnitudes.max(axis=0), out=of_columns)
    peaks = np.concatenate([of_rows, of_columns]).view(matrix.dtype).astype(np.float64)
    return float(peaks[peaks > 0].min(initial=np.inf))
