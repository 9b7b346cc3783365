"""Rounds a float matrix to a group-wise integer format. This is the definition, and core's default for the hook."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenplane import checks
from tokenplane.buffers import Array
from tokenplane.host import host_threads
from tokenplane.quantization import QuantFormat, QuantizedArray

_CHUNK_ELEMENTS = 1 << 17
"""So many are rounded at a time, so that the temporary arrays stay in the processor's cache."""


def quantize(matrix: Array, format: QuantFormat) -> QuantizedArray:
    """Round to nearest in float32, with each group's first largest magnitude at the format's most negative value.

    That uses the whole signed range, so scales may be negative. Each weight is multiplied by the inverse of its stored
    scale, and a tie goes to the even value. Zero points, if the format has them, are 0.
    """
    check_rounding(matrix, format)
    rows, columns = matrix.shape
    size = format.group_size
    limit = 2 ** (format.bits - 1)
    values = np.empty((rows, columns), np.int8)
    scales = np.empty(*format.layout(matrix.shape)["scales"])
    step = max(1, _CHUNK_ELEMENTS // columns)

    def round_rows(start: int) -> None:
        chunk = slice(start, start + step)
        groups = matrix[chunk].astype(np.float32).reshape(-1, size)
        extreme = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)]
        with np.errstate(all="ignore"):  # A weight that is not finite gives a scale, and so logits, that are not.
            scales[chunk] = (extreme / -limit).reshape(-1, columns // size)
            stored = scales[chunk].astype(np.float32).reshape(-1, 1)
            groups *= np.where(stored == 0, 0, 1 / stored)
            values[chunk] = np.rint(groups, out=groups).clip(-limit, limit - 1, out=groups).reshape(-1, columns)

    with ThreadPoolExecutor(min(8, host_threads())) as pool:
        list(pool.map(round_rows, range(0, rows, step)))
    zeros = np.zeros(scales.shape, np.int8) if format.zero_points else None
    return QuantizedArray(format=format, values=values, scales=scales, zeros=zeros)


def check_rounding(matrix: Array, format: QuantFormat) -> None:
    """Refuse a matrix or a format that `quantize` does not take."""
    has_more = format.offsets or format.supergroup_size or format.codebook or format.float8 or format.column_orders
    checks.require(not has_more, "only a format of signed integers with one scale for each group can be rounded to")
    is_matrix = isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.size and matrix.dtype.kind not in "OSUc"
    checks.require(
        is_matrix and matrix.shape[1] % format.group_size == 0,
        f"only a matrix of numbers whose columns are a multiple of {format.group_size} can be rounded to this format",
    )
