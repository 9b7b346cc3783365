"""A decoder in float64, over one whole sequence, with no cache, batch or page."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_conformance.oracle.precision import ROUNDOFF, Precision

_QUERIES = 256  # Attended at one time, so that a long sequence never holds all its scores.


@attrs.frozen(kw_only=True)
class Noise:
    """Random errors of the size that a declared precision causes. The default is none."""

    stored: float = 0.0
    computed: float = 0.0
    cached: float = 0.0
    has_int8_cache: bool = False
    quantized: float = 0.0
    rng: np.random.Generator = attrs.Factory(lambda: np.random.default_rng(0))

    @classmethod
    def of(cls, precision: Precision, kv_dtype: str, *, quantized: bool) -> "Noise":
        bits = precision.quantized_activation_bits
        return cls(
            stored=precision.stored,
            computed=precision.computed,
            cached=ROUNDOFF[kv_dtype],
            has_int8_cache=kv_dtype == "int8",
            quantized=2.0 ** (1 - bits) if bits and quantized else 0.0,
        )

    def rounded(self, x: Array, roundoff: float) -> Array:
        return x * (1 + roundoff / 2 * self.rng.standard_normal(x.shape))

    def in_cache(self, heads: Array) -> Array:
        if not self.has_int8_cache:
            return self.rounded(heads, self.cached)
        largest = np.abs(heads).max(axis=-1, keepdims=True)
        return np.asarray(heads + self.cached * largest * self.rng.uniform(-1, 1, heads.shape))

    def spread(self, x: Array, share: float) -> Array:
        """An error in each element that is relative to its whole row."""
        size = np.sqrt((x * x).mean(axis=-1, keepdims=True))
        return np.asarray(x + share * size * self.rng.standard_normal(x.shape))

    def result(self, x: Array, terms: int = 1) -> Array:
        if not (self.computed or self.stored):
            return x
        return self.rounded(self.spread(x, self.computed * math.sqrt(terms) / 3), self.stored)


@attrs.frozen
class Pass:
    """The parts of a decoder, over weights with transformers' names. Heads are [heads, tokens, size]."""

    weights: Mapping[str, Array]
    noise: Noise
    eps: float

    def look_up(self, name: str, tokens: Sequence[int]) -> Array:
        return self.weights[f"{name}.weight"][list(tokens)].astype(np.float64)

    def norm(self, x: Array, name: str) -> Array:
        normed = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.eps)
        return self.noise.result(normed * self.weights[f"{name}.weight"], 4)

    def project(self, x: Array, name: str) -> Array:
        product = self.noise.spread(x, self.noise.quantized) @ self.weights[f"{name}.weight"].T
        return self.noise.result(product + self.weights.get(f"{name}.bias", 0), x.shape[1])

    def heads(self, x: Array, name: str, size: int) -> Array:
        return self.project(x, name).reshape(len(x), -1, size).transpose(1, 0, 2)

    def rotate(self, x: Array, theta: float, share: float = 1.0) -> Array:
        size = int(x.shape[2] * share)
        # The angles are float32 by definition: the models were trained with them so.
        frequencies = (theta ** -(np.arange(0, size, 2) / size)).astype(np.float32)
        turns = np.exp(1j * np.outer(np.arange(x.shape[1], dtype=np.float32), frequencies).astype(np.float64))
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 : size]) * turns
        return self.noise.result(np.concatenate([turned.real, turned.imag, x[..., size:]], axis=-1), 2)

    def attend(self, q: Array, k: Array, v: Array, window: int | None = None) -> Array:
        noise, (heads, count, size) = self.noise, q.shape
        k, v = (noise.in_cache(cached).repeat(heads // len(cached), axis=0) for cached in (k, v))
        out = np.empty(q.shape)
        for start in range(0, count, _QUERIES):
            stop = min(count, start + _QUERIES)
            age = np.arange(start, stop)[:, None] - np.arange(stop)
            scores = noise.result(q[:, start:stop] @ k[:, :stop].transpose(0, 2, 1), size) / math.sqrt(size)
            shares = np.exp(_log_softmax(np.where((age >= 0) & (age < (window or count)), scores, -np.inf)))
            out[:, start:stop] = shares @ v[:, :stop]
        return noise.result(out, count).transpose(1, 0, 2).reshape(count, -1)

    def gated_mlp(self, x: Array, name: str, parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> Array:
        gate, up = (self.project(x, f"{name}.{part}") for part in parts[:2])
        return self.project(self.noise.result(gate / (1 + np.exp(-gate)) * up, 4), f"{name}.{parts[2]}")

    def mixture(self, x: Array, name: str, top_k: int) -> Array:
        """Mixtral's. The choice takes no noise: a model that is tested has no near-tie."""
        exact = x @ self.weights[f"{name}.gate.weight"].T
        is_chosen = exact >= np.sort(exact)[:, -top_k, None]
        logits = np.where(is_chosen, self.project(x, f"{name}.gate"), -np.inf)
        shares = self.noise.rounded(np.exp(_log_softmax(logits)), self.noise.stored)
        outputs = [self.gated_mlp(x, f"{name}.experts.{index}", ("w1", "w3", "w2")) for index in range(exact.shape[1])]
        return self.noise.result(np.einsum("te,etw->tw", shares, np.array(outputs)), top_k)

    def predict(self, x: Array, head: str) -> Array:
        return _log_softmax(self.project(x, head))


def log_probabilities(
    config: Mapping[str, Any], weights: Mapping[str, Array], tokens: Sequence[int], noise: Noise
) -> Array:
    """[tokens, vocabulary]: the distribution after each token. `config` and `weights` have transformers' names."""
    run = Pass(weights, noise, config["rms_norm_eps"])

    def heads(x: Array, name: str) -> Array:
        split = run.heads(x, f"{name}_proj", config["head_dim"])
        return run.norm(split, f"{name}_norm") if f"{name}_norm.weight" in weights else split

    hidden = run.look_up("model.embed_tokens", tokens)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        x = run.norm(hidden, f"{layer}.input_layernorm")
        q, k, v = (heads(x, f"{layer}.self_attn.{part}") for part in "qkv")
        k, q = (run.rotate(part, config["rope_theta"]) for part in (k, q))
        attended = run.attend(q, k, v, config.get("sliding_window"))
        hidden = noise.result(hidden + run.project(attended, f"{layer}.self_attn.o_proj"))
        x = run.norm(hidden, f"{layer}.post_attention_layernorm")
        if top_k := config.get("num_experts_per_tok"):
            update = run.mixture(x, f"{layer}.block_sparse_moe", top_k)
        else:
            update = run.gated_mlp(x, f"{layer}.mlp")
        hidden = noise.result(hidden + update)
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return run.predict(run.norm(hidden, "model.norm"), head)


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
