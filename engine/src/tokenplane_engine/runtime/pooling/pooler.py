"""Turns one input's hidden states into its embedding or its score, on the host."""

from collections.abc import Callable

import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.sentence_transformers import Function, Mode, SentenceConfig

_SMALLEST_NORM = 1e-12

_FUNCTIONS: dict[Function, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "relu": lambda x: np.maximum(x, 0),
}


def embedding(states: Array, first_position: int, config: SentenceConfig, dimensions: int) -> Array:
    """Pool [tokens, width] states, whose first row is at `first_position` of its input.

    A vector is cut to `dimensions` before it is normalised, so that dot products are still cosines.
    """
    vector = np.concatenate([_pool(mode, states, first_position) for mode in config.modes])
    for dense in config.dense:
        vector = _FUNCTIONS[dense.function](np.einsum("oi,i", dense.weight, vector) + dense.bias)
    vector = vector[:dimensions]
    if config.normalize:
        vector = vector / max(np.sqrt(np.square(vector, dtype=np.float64).sum()), _SMALLEST_NORM)
    return vector


def score(logit: Array, config: SentenceConfig) -> Array:
    return _FUNCTIONS[config.score_function](logit)


def _pool(mode: Mode, states: Array, first_position: int) -> Array:
    pooled: Array
    if mode == "cls":
        pooled = states[0]
    elif mode == "lasttoken":
        pooled = states[-1]
    elif mode == "max":
        pooled = states.max(axis=0)
    elif mode == "mean":
        pooled = states.sum(axis=0) / len(states)
    elif mode == "mean_sqrt_len_tokens":
        pooled = states.sum(axis=0) / len(states) ** 0.5
    else:
        pooled = np.average(states, axis=0, weights=first_position + 1 + np.arange(len(states)))
    return pooled
