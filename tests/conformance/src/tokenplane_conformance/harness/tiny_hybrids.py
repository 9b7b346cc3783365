"""Tiny models in which a recurrent layer comes before the attention."""

import numpy as np

from tokenplane_conformance.harness.tiny_model import TinyModel
from tokenplane_conformance.oracle import hybrids

_HEADS, _GROUPS, _SIZE, _TAPS = 4, 2, 32, 4
_WIDTH = _HEADS * _SIZE
_CHANNELS = _WIDTH + 2 * _GROUPS * _SIZE


class _TinyHybrid(TinyModel):
    def _recurrence(self, name: str, hidden: int, norm: int) -> None:
        self.weights[f"{name}.conv1d.weight"] = self._rig.rng.integers(-8, 9, (_CHANNELS, 1, _TAPS)) / 8
        self.weights[f"{name}.A_log"] = np.linspace(-3, 0, _HEADS)
        self._vector(f"{name}.dt_bias", _HEADS, 0)
        self._vector(f"{name}.norm.weight", norm, 1)
        self._matrix(f"{name}.out_proj", hidden, _WIDTH)


class TinyQwen3_5(_TinyHybrid):
    oracle = staticmethod(hybrids.qwen3_5)

    def _build(self, hidden: int, size: int) -> None:
        theta = self.config.pop("rope_theta")
        self.config |= {
            "layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": _TAPS,
            "linear_num_value_heads": _HEADS, "linear_num_key_heads": _GROUPS, "linear_key_head_dim": _SIZE,
            "linear_value_head_dim": _SIZE,
            "rope_parameters": {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.25},
        }  # fmt: skip
        self._matrix("model.embed_tokens", self.config["vocab_size"], hidden)
        self._matrix("lm_head", self.config["vocab_size"], hidden)
        self._vector("model.norm.weight", hidden, 0)
        name = "model.layers.0.linear_attn"
        for part, outputs in (("qkv", _CHANNELS), ("z", _WIDTH), ("a", _HEADS), ("b", _HEADS)):
            self._matrix(f"{name}.in_proj_{part}", outputs, hidden)
        self._recurrence(name, hidden, _SIZE)
        name = "model.layers.1.self_attn"
        queries, keys = self._attention_widths()
        for part, outputs in (("q", 2 * queries), ("k", keys), ("v", keys)):
            self._matrix(f"{name}.{part}_proj", outputs, hidden)
        self._matrix(f"{name}.o_proj", hidden, queries)
        for part in "qk":
            self._vector(f"{name}.{part}_norm.weight", size, 0)
        for layer in ("model.layers.0", "model.layers.1"):
            self._mlp_and_norms(layer, hidden, 0)


class TinyNemotronH(_TinyHybrid):
    oracle = staticmethod(hybrids.nemotron_h)

    def _build(self, hidden: int, size: int) -> None:
        del self.config["rope_theta"]
        self.config |= {
            "hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": _HEADS,
            "mamba_head_dim": _SIZE, "ssm_state_size": _SIZE, "n_groups": _GROUPS, "conv_kernel": _TAPS,
            "layer_norm_epsilon": self.config.pop("rms_norm_eps"),
        }  # fmt: skip
        self._matrix("backbone.embeddings", self.config["vocab_size"], hidden)
        self._matrix("lm_head", self.config["vocab_size"], hidden)
        for norm in ("norm_f", "layers.0.norm", "layers.1.norm", "layers.2.norm"):
            self._vector(f"backbone.{norm}.weight", hidden, 1)
        mamba, attention, mlp = (f"backbone.layers.{index}.mixer" for index in range(3))
        self._matrix(f"{mamba}.in_proj", _WIDTH + _CHANNELS + _HEADS, hidden)
        self._vector(f"{mamba}.conv1d.bias", _CHANNELS, 0)
        self._vector(f"{mamba}.D", _HEADS, 1)
        self._recurrence(mamba, hidden, _WIDTH)
        (queries, keys), inner = self._attention_widths(), self.config["intermediate_size"]
        for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
            self._matrix(f"{attention}.{part}_proj", outputs, hidden)
        self._matrix(f"{attention}.o_proj", hidden, queries)
        self._matrix(f"{mlp}.up_proj", inner, hidden)
        self._matrix(f"{mlp}.down_proj", hidden, inner)


HYBRIDS = {"qwen3_5_text": TinyQwen3_5, "nemotron_h": TinyNemotronH}
