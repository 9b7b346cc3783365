"""Whole tensors that PEFT saves beside the low-rank ones, such as the embedding and the LM head.

PEFT loads them over the model's own. Here the model is shared, so they must be what it already has.
"""

from collections.abc import Collection

import numpy as np

from tokenplane import Array, QuantizedArray, UnsupportedError, quantize
from tokenplane_engine.checkpoints.quantized_arrays import take_rows
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.models.loading import ModelFiles

_ROWS_AT_ONCE = 1024


def check_saved(modules_to_save: Collection[str], tensors: Collection[str]) -> None:
    """Each of `modules_to_save` must have a copy among the adapter's tensors."""
    for module in modules_to_save:
        if not any(f".{module}." in f".{name}" for name in tensors):
            raise UnsupportedError(
                f"modules_to_save names {module!r:.60}, of which it holds no copy: save it again, or remove the name"
            )


def check_copy(copy: StoredTensor, model: ModelFiles, name: str) -> None:
    """Refuse a copy that differs from the model's tensor `name`."""
    if not _is_unchanged(copy, model, name):
        raise UnsupportedError(
            f"its copy of {name} differs from the model's, and whole tensors that were trained or resized "
            "(modules_to_save, save_embedding_layers) are not supported: merge the adapter into the model"
        )


def _is_unchanged(copy: StoredTensor, model: ModelFiles, name: str) -> bool:
    own = model.tensors[name]
    is_reduced = name == HEAD and model.vocab_map is not None
    shape = (model.description.vocab_size, *own.shape[1:]) if is_reduced else own.shape
    if copy.shape != shape:
        return False
    copied, original = copy.load(), own.load()
    if is_reduced:
        copied = copied[model.vocab_map]
    for start in range(0, len(copied), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        if not _same_rows(copied, original, rows):
            return False
    return True


def _same_rows(copied: Array, original: Array | QuantizedArray, rows: slice) -> bool:
    """They are compared at the precision of the copy. A quantised model may also hold the copy, rounded to nearest."""
    if not isinstance(original, QuantizedArray):
        return _equal_when_rounded(copied[rows], original[rows])
    own = take_rows(original, rows).dequantize()
    if _equal_when_rounded(copied[rows], own):
        return True
    is_plain = original.format.feature in ("int4", "int8")
    return is_plain and np.array_equal(quantize(copied[rows], original.format).dequantize(), own)


def _equal_when_rounded(copied: Array, original: Array) -> bool:
    return np.array_equal(copied, original.astype(np.float32).astype(copied.dtype))
