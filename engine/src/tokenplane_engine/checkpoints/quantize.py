"""Rounds a float matrix to a group-wise integer format."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray, host_threads
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight, row_chunks
from tokenplane_engine.checkpoints.widening import widen


def quantize(matrix: Array, format: QuantFormat) -> QuantizedArray:
    """Round to nearest, with each group's largest magnitude at the format's most negative value.

    That uses the whole signed range, so scales may be negative. Zero points, if the format has them, are 0.
    """
    rows, columns = matrix.shape
    size = format.group_size
    limit = 2 ** (format.bits - 1)
    values = np.empty((rows, columns), np.int8)
    scales = np.empty((rows, columns // size), format.scale_dtype)

    def round_rows(chunk: slice) -> None:
        groups = matrix[chunk].astype(np.float32).reshape(-1, size)
        extreme = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)]
        with np.errstate(all="ignore"):  # A weight that is not finite gives a scale, and so logits, that are not.
            scales[chunk] = (extreme / -limit).reshape(-1, columns // size)
            stored = scales[chunk].astype(np.float32).reshape(-1, 1)
            groups *= np.where(stored == 0, 0, 1 / stored)
            values[chunk] = np.rint(groups, out=groups).clip(-limit, limit - 1, out=groups).reshape(-1, columns)

    with ThreadPoolExecutor(min(8, host_threads())) as pool:
        list(pool.map(round_rows, row_chunks(matrix.shape)))
    zeros = np.zeros(scales.shape, np.int8) if format.zero_points else None
    return QuantizedArray(format=format, values=values, scales=scales, zeros=zeros)


def stored_format(name: str, tensor: Weight, quantization: str, declared: Sequence[QuantFormat]) -> QuantFormat | None:
    """Return the first of `declared` that suits a matrix, or None if no group size divides its rows."""
    # The vocabulary's matrices lose most from rounding, so they keep 8 bits.
    is_vocabulary_matrix = tensor.is_table or name in (EMBEDDING, EMBEDDING.removeprefix("model."), HEAD)
    bits = 8 if is_vocabulary_matrix else int(quantization.removeprefix("int"))
    choices = [format for format in declared if format.feature == f"int{bits}"]
    choices = choices or [QuantFormat(bits=bits, group_size=32)]
    return next((format for format in choices if tensor.shape[1] % format.group_size == 0), None)


def convert(data: Array | QuantizedArray, format: QuantFormat | None) -> Array | QuantizedArray:
    """Return `data` in `format`, or as floats for None. Data that is quantised already keeps its weights."""
    if not isinstance(data, QuantizedArray):
        return quantize(data, format) if format else data
    return widen(data, format) if format else data.dequantize()


def refuse_second_rounding(tensors: Mapping[str, Weight], quantization: str | None) -> None:
    """Refuse the `quantization` option for a model whose file is quantised."""
    if quantization and any(tensor.format for tensor in tensors.values()):
        raise InvalidInputError(
            f"the model is quantised already, and quantization {quantization} would round it again: "
            "leave that out, or use the model's float checkpoint"
        )
