"""An engine folder's weights: safetensors under the checkpoint's names, with the embedding in a file of its own.

A quantised matrix NAME has float16 scales in NAME.scales. At 8 bits it is I8. At 4 bits it is U8 with half the
columns: the low nibbles hold the first half of a row, and the high ones the second.
"""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray
from tokenplane_engine.checkpoints.quantize import quantize, stored_format
from tokenplane_engine.checkpoints.safetensors_reader import SINGLE, StoredTensor, read_tensors
from tokenplane_engine.checkpoints.safetensors_writer import Pending, write_tensors
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.checkpoints.weight_ranges import outside_float16

EMBEDDING_FILE = "embedding.safetensors"

_FORMATS = tuple(QuantFormat(bits=bits, group_size=size) for bits, size in ((8, 64), (8, 32), (4, 32)))

log = logging.getLogger("tokenplane")


def write_engine_weights(folder: Path, tensors: Mapping[str, Weight], quantization: str | None) -> None:
    """Write a model's tensors into `folder`, and quantise its matrices if `quantization` is given."""
    wide = outside_float16(tensors) if quantization else set()
    files: dict[str, dict[str, Pending]] = {SINGLE: {}, EMBEDDING_FILE: {}}
    unrounded = []
    for name, tensor in tensors.items():
        if name == HEAD and tensor is tensors[EMBEDDING]:  # A tied head is stored once.
            continue
        file, key = (EMBEDDING_FILE, "embedding") if name == EMBEDDING else (SINGLE, name)
        if quantization and tensor.is_matrix and tensor.quantize and name not in wide:
            if format := stored_format(name, tensor, quantization, _FORMATS):
                files[file] |= _quantized_entries(key, tensor, format)
                continue
            unrounded.append(name)
        dtype = np.dtype(np.float32) if tensor.dtype == np.float64 else tensor.dtype
        files[file][key] = Pending(tensor.shape, dtype, tensor.load)
    for file, pending in files.items():
        write_tensors(folder / file, pending)
    for names, cause in (
        (sorted(wide), "float16 cannot hold their scales"),
        (unrounded, "no group size divides their rows"),
    ):
        if names:
            log.warning("%d matrices, such as %s, are not quantised: %s", len(names), names[0], cause)


def read_engine_weights(folder: Path) -> dict[str, Weight]:
    """Return an engine's weights under their checkpoint's names. None of them is read yet."""
    stored = read_tensors(folder / SINGLE) | read_tensors(folder / EMBEDDING_FILE)
    weights = {}
    for key, tensor in stored.items():
        if not key.endswith(".scales"):
            name = EMBEDDING if key == "embedding" else key
            weights[name] = _weight(tensor, stored.get(f"{key}.scales"))
    return weights


def _quantized_entries(name: str, tensor: Weight, format: QuantFormat) -> dict[str, Pending]:
    """Return a matrix's values and scales, to be written in that order. Making the values makes the scales too."""
    rows, columns = tensor.shape
    scales: list[Array] = []

    def values() -> Array:
        rounded = quantize(tensor.load(), format)
        scales.append(rounded.scales)
        if format.bits == 8:
            return rounded.values
        low, high = np.hsplit(rounded.values.view(np.uint8), 2)
        return np.asarray((low & 0xF) | (high << 4))

    return {
        name: Pending((rows, columns * format.bits // 8), np.dtype(np.int8 if format.bits == 8 else np.uint8), values),
        f"{name}.scales": Pending((rows, columns // format.group_size), np.dtype(np.float16), scales.pop),
    }


def _weight(values: StoredTensor, scales: StoredTensor | None) -> Weight:
    if scales is None:
        return Weight(shape=values.shape, dtype=values.dtype, load=values.load)
    # The format is not stored: it follows from the dtype of the values, and the number of them for each scale.
    if len(scales.shape) == 2 and scales.code == "F16":
        rows, groups = scales.shape
        for format in _FORMATS:
            columns = groups * format.group_size
            code = "I8" if format.bits == 8 else "U8"
            if values.code == code and values.shape == (rows, columns * format.bits // 8):
                load = functools.partial(_load_quantized, values, scales, format)
                return Weight(shape=(rows, columns), dtype=scales.dtype, format=format, load=load)
    raise InvalidInputError(f"{values.name} in {values.path} does not fit its scales: build the engine again")


def _load_quantized(stored: StoredTensor, scales: StoredTensor, format: QuantFormat) -> QuantizedArray:
    values = stored.load_bytes().view(np.int8).reshape(stored.shape)
    if format.bits == 4:
        packed = values
        values = np.empty((len(packed), 2 * packed.shape[1]), np.int8)
        low, high = np.hsplit(values, 2)
        # A signed shift from the top of the byte keeps each nibble's sign.
        np.right_shift(packed * np.int8(16), 4, out=low)
        np.right_shift(packed, 4, out=high)
    return QuantizedArray(format=format, values=values, scales=scales.load())
