"""gpt-oss: attention with sinks and a window in every other layer, and experts whose gates are clamped."""

from typing import Any, ClassVar

import msgspec
import numpy as np

from tokenplane import UnsupportedError, kernels
from tokenplane_engine.models import (
    Attention,
    Epsilon,
    Experts,
    Factor,
    Flag,
    GgufKeys,
    GgufLayout,
    LayerCount,
    Module,
    Parameter,
    Positions,
    PreNormLayer,
    Router,
    RoutingRule,
    Size,
    Transformer,
    TransformerConfig,
    Value,
    Weight,
    take_tensor,
)
from tokenplane_engine.models.gguf.rope import rope_parameters

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(TransformerConfig, frozen=True):
    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Positions = 131072
    rms_norm_eps: Epsilon = 1e-5
    attention_bias: Flag = True
    sliding_window: int | None = 128
    rope_theta: Any = 150_000
    rope_parameters: Any = msgspec.field(default_factory=_USUAL_ROPE.copy)
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: Factor = 1.702
    swiglu_limit: Factor = 7.0

    has_windows = True
    other_names: ClassVar = {"num_experts": "num_local_experts", "experts_per_token": "num_experts_per_tok"}


class GptOssExperts(Experts):
    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        """A checkpoint's matrices are [experts, inputs, outputs], and the gate's outputs alternate with the up's.

        MXFP4 ones come as [experts * outputs, inputs].
        """
        count, (rows, width) = self.count, self.up_proj.weight.shape
        inner = rows // count

        def stacked(name: str, inputs: int, outputs: int) -> Weight:
            shape = (count * outputs, inputs)
            if name in tensors and (format := tensors[name].format):
                if not format.codebook:
                    raise UnsupportedError(f"{name} is quantised, and not as MXFP4, which is not supported")
                return take_tensor(tensors, name, shape)
            stored = take_tensor(tensors, name, (count, inputs, outputs))
            return Weight(shape=shape, dtype=stored.dtype, load=lambda: stored.load().swapaxes(1, 2).reshape(shape))

        gate_and_up = stacked(f"{prefix}gate_up_proj", width, 2 * inner)
        weights = gate_and_up.split([np.s_[0::2, :], np.s_[1::2, :]], (rows, width))
        weights.append(stacked(f"{prefix}down_proj", inner, width))
        alternating, whole = [np.s_[:, 0::2], np.s_[:, 1::2]], [np.s_[:]]
        biases = take_tensor(tensors, f"{prefix}gate_up_proj_bias", (count, 2 * inner)).split(alternating, (rows,))
        biases += take_tensor(tensors, f"{prefix}down_proj_bias", (count, width)).split(whole, (count * width,))
        for name, weight, bias in zip(("gate_proj", "up_proj", "down_proj"), weights, biases, strict=True):
            tensors[f"{prefix}{name}.weight"], tensors[f"{prefix}{name}.bias"] = weight, bias


class GptOssMixture(Module):
    def __init__(self, config: GptOssConfig) -> None:
        width, count = config.hidden_size, config.num_local_experts
        clamp = kernels.ClampedGate(limit=config.swiglu_limit, alpha=config.swiglu_alpha)
        self.router = Router(width, RoutingRule(experts=count, top_k=config.num_experts_per_tok), bias=True)
        self.experts = GptOssExperts(width, config.intermediate_size, count, "silu", bias=True, clamp=clamp)

    def forward(self, x: Value) -> Value:
        return self.experts(x, self.router.route(x))


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    return keys.windows(period=2) | {
        "sliding_window": keys.size("attention.sliding_window"),
        "intermediate_size": keys.size("expert_feed_forward_length", keys.count("feed_forward_length", 0)),
        # It was trained without truncation, which only the newest files record.
        "rope_parameters": {"truncate": False} | rope_parameters(keys, keys.head_size),
    }


class GptOss(Transformer):
    model_types = ("gpt_oss",)
    config_class = GptOssConfig
    gguf_layout = GgufLayout("gpt-oss", settings=_gguf_settings, names={"ffn_gate_inp": "mlp.router"})
    config: GptOssConfig

    def make_layer(self, index: int) -> Module:
        config, bias = self.config, bool(self.config.attention_bias)
        window = config.window(index, config.sliding_window, default=index % 2 == 0)
        attention = Attention(
            config.hidden_size, config.heads, config.rope, window=window, qkv_bias=bias, output_bias=bias
        )
        attention.sinks = Parameter((config.heads.queries,))
        return PreNormLayer(config, attention, GptOssMixture(config))
