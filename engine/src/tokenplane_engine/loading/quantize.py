"""Rounds a float matrix to a group-wise integer format."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray, host_threads

_CHUNK_ELEMENTS = 1 << 17  # The float32 temporaries of a chunk stay in the processor's cache.


def quantize(matrix: Array, format: QuantFormat) -> QuantizedArray:
    """Round to nearest, with each group's largest magnitude at the format's most negative value.

    That uses the whole signed range, so scales may be negative. Zero points, if the format has them, are 0.
    """
    rows, columns = matrix.shape
    size, limit = format.group_size, 1 << (format.bits - 1)
    values = np.empty((rows, columns), np.int8)
    scales = np.empty((rows, columns // size), format.scale_dtype)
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
