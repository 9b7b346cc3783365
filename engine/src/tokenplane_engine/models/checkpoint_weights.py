"""Reads the tensors of a safetensors checkpoint for a model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.engine_weights import EMBEDDING_FILE
from tokenplane_engine.checkpoints.prequantized.matrices import claim_matrices
from tokenplane_engine.checkpoints.prequantized.methods import reader_of_config, reader_of_old_folder
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor, read_checkpoint, read_tensors
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.files import read_json
from tokenplane_engine.layers.module import Module
from tokenplane_engine.models.causal_lm import DECODER_PREFIX
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.registry import select_family

_COMPARED_BYTES = 1 << 22


def checkpoint_weights(folder: Path, model: ModelDescription) -> dict[str, Weight]:
    """Return a folder's tensors, unread, under the names and in the forms that the model declares."""
    our_name = model.network.tensor_names.ours
    used = {name: tensor for name, tensor in read_checkpoint(folder).items() if our_name(name)}
    with _naming(folder):
        quantized = _claim_quantized(folder, used)
    weights = {ours: weight for name, weight in quantized.items() if (ours := our_name(name))}
    stored = {ours: tensor for name, tensor in used.items() if (ours := our_name(name))}
    if EMBEDDING not in stored and EMBEDDING not in weights and (folder / EMBEDDING_FILE).exists():
        stored[EMBEDDING] = only_tensor(folder / EMBEDDING_FILE, "embedding")
    # As in transformers: where they are tied, either tensor may stand for both, and two that differ stay apart.
    if model.tied_embeddings and EMBEDDING in stored and HEAD in stored and _equal(stored[EMBEDDING], stored[HEAD]):
        del stored[HEAD]

    for name, tensor in stored.items():
        if quantized and name not in model.tensor_shapes and _is_zero_bias(tensor):  # AutoGPTQ gives every matrix one.
            continue
        is_typed = tensor.is_float or name in model.tensor_shapes  # An unused one may be of any type.
        if is_typed:
            weights[name] = Weight(shape=tensor.shape, dtype=tensor.dtype, load=tensor.array())
        else:
            weights[name] = Weight(shape=tensor.shape, dtype=np.dtype(np.uint8), load=tensor.load)
    with _naming(folder):
        model.network.from_checkpoint(weights, DECODER_PREFIX)
        for name, module in model.network.find(Module).items():
            module.from_checkpoint(weights, f"{name}.")
    return weights


@contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, UnsupportedError) as error:
        raise type(error)(f"the checkpoint in {folder}: {error}") from None


def _claim_quantized(folder: Path, tensors: dict[str, StoredTensor]) -> dict[str, Weight]:
    """Remove the parts of the quantised matrices from `tensors`, and return those matrices."""
    _, keys = select_family(read_json(folder / "config.json"))
    reader = reader_of_config(keys)
    if reader is None and any(tensor.code == "I32" for tensor in tensors.values()):
        reader = reader_of_old_folder(folder)
    if reader is None:
        _refuse_unexplained(tensors)
        return {}
    return claim_matrices(reader, tensors)


def _refuse_unexplained(tensors: Mapping[str, StoredTensor]) -> None:
    if packed := next((name for name in tensors if name.endswith((".qweight", ".weight_packed", "_blocks"))), None):
        raise InvalidInputError(f"{packed} is quantised, but config.json has no quantization_config that says how")


def _is_zero_bias(tensor: StoredTensor) -> bool:
    is_bias = tensor.name.endswith(".bias") and tensor.is_float and len(tensor.shape) == 1
    return is_bias and not tensor.load().any()


def only_tensor(path: Path, name: str) -> StoredTensor:
    """Return the tensor that a file is meant to hold."""
    tensors: Mapping[str, StoredTensor] = read_tensors(path)
    if name not in tensors:
        raise InvalidInputError(f"{path} has no tensor {name}")
    return tensors[name]


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.shape, first.code) != (second.shape, second.code) or not math.prod(first.shape):
        return False
    for start in range(0, first.nbytes, _COMPARED_BYTES):
        stop = min(start + _COMPARED_BYTES, first.nbytes)
        if not np.array_equal(first.load_bytes(start, stop), second.load_bytes(start, stop)):
            return False
    return True
