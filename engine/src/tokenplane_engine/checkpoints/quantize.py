"""Chooses the format that a matrix is rounded to, and converts weights between formats."""

from collections.abc import Mapping, Sequence

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray, quantize
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.checkpoints.widening import widen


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
