"""BERT in float64, over one whole sequence, with nothing packed beside it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenplane import Array
from tokenplane_conformance.oracle.decoder import Noise, Pass
from tokenplane_conformance.oracle.dense import FUNCTIONS


def hidden_states(
    config: Mapping[str, Any], weights: Mapping[str, Array], tokens: Sequence[int], noise: Noise
) -> Array:
    """[tokens, width]: the last layer's output. `config` and `weights` have transformers' names."""
    run, count = Pass(weights, noise, config["layer_norm_eps"]), len(tokens)
    size = config["hidden_size"] // config["num_attention_heads"]
    typed = run.look_up("embeddings.word_embeddings", tokens) + run.look_up("embeddings.token_type_embeddings", [0])
    positioned = noise.result(typed) + run.look_up("embeddings.position_embeddings", range(count))
    hidden = _layer_norm(run, noise.result(positioned), "embeddings.LayerNorm")
    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        q, k, v = (run.heads(hidden, f"{layer}.attention.self.{part}", size) for part in ("query", "key", "value"))
        hidden = _add_and_norm(run, _attend(noise, q, k, v), hidden, f"{layer}.attention.output")
        inner = noise.result(FUNCTIONS["gelu"](run.project(hidden, f"{layer}.intermediate.dense")), 4)
        hidden = _add_and_norm(run, inner, hidden, f"{layer}.output")
    return hidden


def _attend(noise: Noise, q: Array, k: Array, v: Array) -> Array:
    _, count, size = q.shape
    scores = noise.result(q @ k.transpose(0, 2, 1), size) / math.sqrt(size)
    shares = np.exp(scores - scores.max(axis=2, keepdims=True))
    attended = shares / shares.sum(axis=2, keepdims=True) @ v
    return noise.result(attended, count).transpose(1, 0, 2).reshape(count, -1)


def _add_and_norm(run: Pass, result: Array, residual: Array, name: str) -> Array:
    total = run.noise.result(run.project(result, f"{name}.dense") + residual)
    return _layer_norm(run, total, f"{name}.LayerNorm")


def _layer_norm(run: Pass, x: Array, name: str) -> Array:
    return np.asarray(run.norm(x - x.mean(axis=-1, keepdims=True), name) + run.weights[f"{name}.bias"])
