"""Reads the tensors of a safetensors checkpoint for a model."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tokenplane import InvalidInputError
from tokenplane_engine.checkpoints.engine_weights import EMBEDDING_FILE
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor, read_checkpoint, read_tensors
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.layers.module import Module
from tokenplane_engine.models.causal_lm import DECODER_PREFIX
from tokenplane_engine.models.description import ModelDescription

_COMPARED_BYTES = 1 << 22


def checkpoint_weights(folder: Path, model: ModelDescription) -> dict[str, Weight]:
    """Return a folder's tensors, unread, under the names and in the forms that the model declares."""
    stored: dict[str, StoredTensor] = {}
    for stored_name, tensor in read_checkpoint(folder).items():
        if name := model.network.tensor_names.ours(stored_name):
            stored[name] = tensor
    if EMBEDDING not in stored and (folder / EMBEDDING_FILE).exists():
        stored[EMBEDDING] = only_tensor(folder / EMBEDDING_FILE, "embedding")
    # As in transformers: where they are tied, either tensor may stand for both, and two that differ stay apart.
    if model.tied_embeddings and EMBEDDING in stored and HEAD in stored and _equal(stored[EMBEDDING], stored[HEAD]):
        del stored[HEAD]

    weights = {}
    for name, tensor in stored.items():
        is_typed = tensor.is_float or name in model.tensor_shapes  # An unused one may be of any type.
        weights[name] = Weight(
            shape=tensor.shape, dtype=tensor.dtype if is_typed else np.dtype(np.uint8), load=tensor.load
        )
    try:
        model.network.from_checkpoint(weights, DECODER_PREFIX)
        for name, module in model.network.find(Module).items():
            module.from_checkpoint(weights, f"{name}.")
    except InvalidInputError as error:
        raise InvalidInputError(f"the checkpoint in {folder}: {error}") from None
    return weights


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
