"""DeepSeek-V3 and R1: latent attention, and after the first layers a mixture of experts that are chosen by groups."""

import math
from typing import Any, ClassVar, Literal

import msgspec

from tokenplane import UnsupportedError
from tokenplane_engine.layers.latent_attention import LatentAttention, LatentSizes
from tokenplane_engine.models import (
    Count,
    Epsilon,
    Factor,
    Flag,
    GatedMLP,
    GgufKeys,
    GgufLayout,
    Heads,
    LayerCount,
    MixtureOfExperts,
    Module,
    Positions,
    PreNormLayer,
    RoutingRule,
    Size,
    Transformer,
    TransformerConfig,
    Weight,
)
from tokenplane_engine.models.gguf.rope import rope_parameters
from tokenplane_engine.models.gguf.settings import SIGMOID
from tokenplane_engine.models.validation import validate


class GroupedExpertsConfig(TransformerConfig, frozen=True):
    first_k_dense_replace: Count = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Size = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: Flag = True
    routed_scaling_factor: Factor = 2.5
    # DeepSeek's own code reads these, and its other values are other architectures.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    other_names: ClassVar = {"num_local_experts": "n_routed_experts"}

    def make_mlp(self, layer: int) -> Module:
        width, inner = self.hidden_size, self.moe_intermediate_size
        if layer < self.first_k_dense_replace:
            return GatedMLP(width, self.intermediate_size, self.activation)
        rule = RoutingRule(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=bool(self.norm_topk_prob),
            groups=self.n_group,
            top_groups=self.topk_group,
            scale=self.routed_scaling_factor,
        )
        shared = GatedMLP(width, inner * self.n_shared_experts, self.activation)
        return MixtureOfExperts(width, inner, self.activation, rule, shared)


class WithPredictionLayer(Transformer):
    """A model whose checkpoints have one more layer, which predicts a second token and is not used."""

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        layer = f"{prefix}layers.{self.config.num_hidden_layers}."
        if f"{layer}eh_proj.weight" in tensors:
            for name in [name for name in tensors if name.startswith(layer)]:
                del tensors[name]


class _ScoreScaling(msgspec.Struct):
    mscale_all_dim: Epsilon | None = None


class DeepseekV3Config(GroupedExpertsConfig, frozen=True):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: LayerCount = 61
    num_attention_heads: Size = 128
    max_position_embeddings: Positions = 4096
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: Flag = True

    @property
    def heads(self) -> Heads:
        """The rotated part of the heads, which is what `rope` is for."""
        return Heads(self.num_attention_heads, 1, self.qk_rope_head_dim)

    @property
    def score_scale(self) -> float:
        scale = 1 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)
        scaling = self.rope.scaling
        if scaling and (strength := validate(self.rope_settings, _ScoreScaling).mscale_all_dim):
            scale *= (1 + 0.1 * strength * math.log(max(scaling.factor, 1))) ** 2
        return scale


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    keys.expect("expert_gating_func", SIGMOID, 0)
    if not keys.has_tensor("exp_probs_b.bias"):  # Only experts that are scored by a sigmoid have it.
        raise UnsupportedError("a deepseek2 file with no exp_probs_b, such as DeepSeek-V2's, is not supported")
    # An older file has the heads' sizes under the plain keys. In a newer one, those describe the cache.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    keys.ignore("attention.key_length", "attention.value_length", "attention.head_count_kv")
    rotated = keys.size("rope.dimension_count")
    strength = round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0), 6)  # The file has a tenth of it.
    return {
        "head_dim": rotated,
        "q_lora_rank": keys.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}") - rotated,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
        "rope_parameters": rope_parameters(keys, rotated) | {"mscale": strength, "mscale_all_dim": strength},
    }


class DeepseekV3(WithPredictionLayer):
    model_types = ("deepseek_v3",)
    config_class = DeepseekV3Config
    gguf_layout = GgufLayout("deepseek2", settings=_gguf_settings)
    config: DeepseekV3Config

    def make_layer(self, index: int) -> Module:
        config = self.config
        sizes = LatentSizes(
            config.num_attention_heads,
            config.q_lora_rank,
            config.kv_lora_rank,
            config.qk_nope_head_dim,
            config.v_head_dim,
        )
        attention = LatentAttention(
            config.hidden_size,
            sizes,
            config.rope,
            scale=config.score_scale,
            interleaved=bool(config.rope_interleave),
            bias=bool(config.attention_bias),
        )
        return PreNormLayer(config, attention, config.make_mlp(index))
