"""An engine folder's weights: safetensors under the checkpoint's names, with the embedding in a file of its own.

A quantised matrix NAME has its values under that name: U8 as `packing.py` describes, or else I8. Its other arrays are
NAME.scales, NAME.zeros and so on. NAME.format is its `QuantFormat` as JSON. The three formats of the `quantization`
option are not written out, since the shapes tell them apart.
"""

import functools
import json
import logging
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray, TokenplaneError, checks, quantize
from tokenplane_engine.checkpoints.engine_folder import EngineFolder
from tokenplane_engine.checkpoints.packing import is_packed, pack, unpack
from tokenplane_engine.checkpoints.quantize import stored_format
from tokenplane_engine.checkpoints.safetensors_reader import CODES, SINGLE, StoredTensor, read_tensors
from tokenplane_engine.checkpoints.safetensors_writer import Pending, write_tensors
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.checkpoints.weight_ranges import outside_float16

EMBEDDING_FILE = "embedding.safetensors"
TOWER_FILE = "tower.safetensors"
"""A vision tower's tensors. They are verified when they are loaded, for the first picture."""

_FORMATS = tuple(QuantFormat(bits=bits, group_size=size) for bits, size in ((8, 64), (8, 32), (4, 32)))
_PARTS = tuple(f".{field.name}" for field in attrs.fields(QuantizedArray))
"""What may follow the name of a quantised matrix."""

log = logging.getLogger("tokenplane")


def write_engine_weights(folder: Path, tensors: Mapping[str, Weight], quantization: str | None) -> None:
    """Write a model's tensors into `folder`. Quantised ones stay as they are, and `quantization` rounds the others."""
    wide = outside_float16(tensors) if quantization else set()
    files: dict[str, dict[str, Pending]] = {SINGLE: {}, EMBEDDING_FILE: {}}
    unrounded = []
    for name, tensor in tensors.items():
        if name == HEAD and tensor is tensors[EMBEDDING]:  # A tied head is stored once.
            continue
        file, key = (EMBEDDING_FILE, "embedding") if name == EMBEDDING else (SINGLE, name)
        if tensor.format:
            files[file] |= _quantized_entries(key, tensor, tensor.format)
            continue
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


def checked_engine_weights(engine: EngineFolder) -> dict[str, Weight]:
    """Return an engine's portable weights, whose files are verified before any of them is used.

    Beside packed weights they may never be needed, so the check then waits for the first one that loads.
    """
    if not engine.has_packed_weights:
        engine.verify(skip=(TOWER_FILE,))
        return read_engine_weights(engine.path)
    engine.verify(skip=(SINGLE, EMBEDDING_FILE, TOWER_FILE))  # Any others, such as the vocabulary's map, are used now.
    try:
        weights = read_engine_weights(engine.path)
    except TokenplaneError:
        engine.verify()  # If a file is damaged, that is the better message.
        raise
    lock, verify_once = threading.Lock(), functools.cache(engine.verify)

    def verify_and_load(load: Callable[[], Any]) -> Any:
        with lock:
            verify_once()
        return load()

    return {name: attrs.evolve(one, load=functools.partial(verify_and_load, one.load)) for name, one in weights.items()}


def read_engine_weights(folder: Path) -> dict[str, Weight]:
    """Return an engine's weights under their checkpoint's names. None of them is read yet."""
    stored = read_tensors(folder / SINGLE) | read_tensors(folder / EMBEDDING_FILE)
    weights = {}
    for key, tensor in stored.items():
        matrix, dot, part = key.rpartition(".")
        if dot + part in _PARTS and matrix in stored:
            continue
        name = EMBEDDING if key == "embedding" else key
        if f"{key}.scales" in stored:
            weights[name] = _quantized_weight(key, stored)
        else:
            weights[name] = Weight(shape=tensor.shape, dtype=tensor.dtype, load=tensor.array())
    return weights


def _stored_layout(name: str, format: QuantFormat, shape: tuple[int, ...]) -> dict[str, tuple[Any, np.dtype[Any]]]:
    """Return the shape and dtype of each of a quantised matrix's tensors, by name. The values come first."""
    rows, columns = shape
    layout = format.layout(shape)
    values = layout.pop("values")
    packed = ((rows, columns * format.bits // 8), np.dtype(np.uint8))
    return {name: packed if is_packed(format, columns) else values} | {
        f"{name}.{part}": array for part, array in layout.items()
    }


def _quantized_entries(name: str, tensor: Weight, format: QuantFormat) -> dict[str, Pending]:
    """Return a matrix's tensors, to be written in that order. Making the values makes the others too."""
    unwritten: dict[str, Array] = {}

    def load(key: str) -> Array:
        if key != name:
            return unwritten.pop(key)
        arrays = (tensor.load() if tensor.format else quantize(tensor.load(), format)).arrays
        values = arrays.pop("values")
        unwritten.update((f"{name}.{part}", array) for part, array in arrays.items())
        return pack(values, format.bits) if is_packed(format, tensor.shape[1]) else values

    entries = {
        key: Pending(shape, dtype, functools.partial(load, key))
        for key, (shape, dtype) in _stored_layout(name, format, tensor.shape).items()
    }
    if format not in _FORMATS:
        text = np.frombuffer(json.dumps(attrs.asdict(format), default=int).encode(), np.uint8)
        entries[f"{name}.format"] = Pending(text.shape, text.dtype, lambda: text)
    return entries


def _quantized_weight(name: str, stored: Mapping[str, StoredTensor]) -> Weight:
    values, scales, written = stored[name], stored[f"{name}.scales"], stored.get(f"{name}.format")
    found = {key: (stored[key].shape, CODES.get(stored[key].code)) for key in _keys(name) if key in stored}
    if len(scales.shape) == 2:
        rows, blocks = scales.shape
        for format in [_read_format(written)] if written else _FORMATS:
            shape = (rows, blocks * format.block_size)
            if found == _stored_layout(name, format, shape):
                return Weight.quantized(format, shape, functools.partial(_load_quantized, name, stored, format, shape))
    raise InvalidInputError(f"{values.name} in {values.path} does not fit its scales: build the engine again")


def _keys(name: str) -> list[str]:
    return [name, *(name + part for part in _PARTS if part != ".format")]


def _read_format(written: StoredTensor) -> QuantFormat:
    try:
        checks.require(written.code == "U8", "it is not text")
        fields = json.loads(written.load_bytes().tobytes())
        return QuantFormat(**fields | {"codebook": fields["codebook"] and tuple(fields["codebook"])})
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InvalidInputError(f"{written.name} in {written.path} is damaged ({error}): build it again") from None


def _load_quantized(
    name: str, stored: Mapping[str, StoredTensor], format: QuantFormat, shape: tuple[int, ...]
) -> QuantizedArray:
    arrays = {
        key.removeprefix(f"{name}."): stored[key].load_bytes().view(dtype).reshape(stored_shape)
        for key, (stored_shape, dtype) in _stored_layout(name, format, shape).items()
    }
    values = arrays.pop(name)
    if is_packed(format, shape[1]):
        values = unpack(values, format)
    return QuantizedArray(format=format, values=values, **arrays)
