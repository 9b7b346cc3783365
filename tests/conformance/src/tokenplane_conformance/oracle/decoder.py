"""A dense decoder in float64, over one whole sequence, with no cache, batch or page."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_conformance.oracle.precision import ROUNDOFF, Precision


@attrs.frozen(kw_only=True)
class Noise:
    """Random errors of the size that a declared precision causes. The default is none."""

    stored: float = 0.0
    computed: float = 0.0
    cached: float = 0.0
    quantized: float = 0.0
    rng: np.random.Generator = attrs.Factory(lambda: np.random.default_rng(0))

    @classmethod
    def of(cls, precision: Precision, kv_dtype: str, *, quantized: bool) -> "Noise":
        bits = precision.quantized_activation_bits
        return cls(
            stored=precision.stored,
            computed=precision.computed,
            cached=ROUNDOFF[kv_dtype],
            quantized=2.0 ** (1 - bits) if bits and quantized else 0.0,
        )

    def rounded(self, x: Array, roundoff: float) -> Array:
        return x * (1 + roundoff / 2 * self.rng.standard_normal(x.shape))

    def spread(self, x: Array, share: float) -> Array:
        """An error in each element that is relative to its whole row."""
        size = np.sqrt((x * x).mean(axis=-1, keepdims=True))
        return np.asarray(x + share * size * self.rng.standard_normal(x.shape))

    def result(self, x: Array, terms: int = 1) -> Array:
        return self.rounded(self.spread(x, self.computed * math.sqrt(terms) / 3), self.stored)


def log_probabilities(
    config: Mapping[str, Any], weights: Mapping[str, Array], tokens: Sequence[int], noise: Noise
) -> Array:
    """[tokens, vocabulary]: the distribution after each token. `config` and `weights` have transformers' names."""
    count, size, group = len(tokens), config["head_dim"], config["num_attention_heads"] // config["num_key_value_heads"]
    age = np.arange(count)[:, None] - np.arange(count)
    visible = (age >= 0) & (age < (config.get("sliding_window") or count))
    # The angles are float32 by definition: the models were trained with them so.
    frequencies = (config["rope_theta"] ** -(np.arange(0, size, 2) / size)).astype(np.float32)
    turns = np.exp(1j * np.outer(np.arange(count, dtype=np.float32), frequencies).astype(np.float64))

    def norm(x: Array, name: str) -> Array:
        normed = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + config["rms_norm_eps"])
        return noise.result(normed * weights[f"{name}.weight"], 4)

    def project(x: Array, name: str) -> Array:
        product = noise.spread(x, noise.quantized) @ weights[f"{name}.weight"].T
        return noise.result(product + weights.get(f"{name}.bias", 0), x.shape[1])

    def heads(x: Array, name: str) -> Array:
        split = project(x, f"{name}_proj").reshape(count, -1, size).transpose(1, 0, 2)
        return norm(split, f"{name}_norm") if f"{name}_norm.weight" in weights else split

    def rotate(x: Array) -> Array:
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return noise.result(np.concatenate([turned.real, turned.imag], axis=-1), 2)

    hidden = weights["model.embed_tokens.weight"][list(tokens)].astype(np.float64)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        x = norm(hidden, f"{layer}.input_layernorm")
        q, k, v = (heads(x, f"{layer}.self_attn.{part}") for part in "qkv")
        k, v = (noise.rounded(cached, noise.cached).repeat(group, axis=0) for cached in (rotate(k), v))
        scores = np.where(visible, noise.result(rotate(q) @ k.transpose(0, 2, 1), size) / math.sqrt(size), -np.inf)
        attended = noise.result(np.exp(_log_softmax(scores)) @ v, count).transpose(1, 0, 2).reshape(count, -1)
        hidden = noise.result(hidden + project(attended, f"{layer}.self_attn.o_proj"))

        x = norm(hidden, f"{layer}.post_attention_layernorm")
        gate, up = project(x, f"{layer}.mlp.gate_proj"), project(x, f"{layer}.mlp.up_proj")
        gated = noise.result(gate / (1 + np.exp(-gate)) * up, 4)
        hidden = noise.result(hidden + project(gated, f"{layer}.mlp.down_proj"))
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return _log_softmax(project(norm(hidden, "model.norm"), head))


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
