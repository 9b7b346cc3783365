"""Checks a prompt's embeddings, deepstack features and positions against the model."""

import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.scheduling.embedded import Embedded
from tokenplane_engine.text.prompts import Prompt


def read_embedded(prompt: Prompt, length: int, model: ModelDescription) -> Embedded | None:
    """Return what a prompt of `length` tokens gives beside them, or None if it gives nothing."""
    if prompt.embeddings is None:
        return None
    indices = np.arange(length)
    if (mask := prompt.embedding_mask) is not None:
        _require_shape("embedding_mask", mask, length)
        indices = indices[mask]
    _require_shape("embeddings", prompt.embeddings, len(indices), model.hidden_size)
    rows = prompt.embeddings[None]
    if (features := prompt.deepstack) is not None and len(features):
        if len(features) > model.deepstack:
            raise UnsupportedError(f"deepstack has {len(features)} features, and this model takes {model.deepstack}")
        _require_shape("deepstack", features, len(features), *prompt.embeddings.shape)
        rows = np.concatenate([rows, features])
    positions, shift = prompt.positions, 0
    if positions is not None:
        if not model.has_position_axes:
            raise UnsupportedError(
                f"positions is not supported for {model.model_type}, which has one axis: leave it out"
            )
        _require_shape("positions", positions, 3, length)
        checks.require(0 <= positions.min() <= positions.max() < length, f"positions must be from 0 to {length - 1}")
        shift = int(positions.max()) + 1 - length
    return Embedded(length=length, indices=indices, rows=rows, positions=positions, shift=shift)


def _require_shape(name: str, array: Array, *shape: int) -> None:
    if array.shape != shape:
        raise InvalidInputError(f"{name} must have shape {list(shape)}, not {list(array.shape)}")
