"""GLM-4.5 and later: attention that rotates half of each head, and DeepSeek-V3's mixture of experts."""

from typing import Any

from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Count,
    Epsilon,
    Factor,
    Flag,
    GgufKeys,
    GgufLayout,
    LayerCount,
    Module,
    Positions,
    PreNormLayer,
    RMSNorm,
    Size,
)
from tokenplane_engine.models.families.deepseek_v3 import GroupedExpertsConfig, WithPredictionLayer
from tokenplane_engine.models.gguf.settings import SIGMOID


class Glm4MoeConfig(GroupedExpertsConfig, frozen=True):
    vocab_size: Size = 151552
    intermediate_size: Size = 10944
    num_hidden_layers: LayerCount = 46
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Positions = 131072
    rms_norm_eps: Epsilon = 1e-5
    partial_rotary_factor: Any = 0.5
    use_qk_norm: Flag = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Factor = 1.0

    rotates_partly = True


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    keys.expect("expert_gating_func", SIGMOID, 0)
    return {"use_qk_norm": keys.has_tensor("attn_q_norm.weight")}


class Glm4Moe(WithPredictionLayer):
    model_types = ("glm4_moe",)
    config_class = Glm4MoeConfig
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
    gguf_layout = GgufLayout("glm4moe", settings=_gguf_settings)
    config: Glm4MoeConfig

    def make_layer(self, index: int) -> Module:
        config = self.config
        attention = Attention(
            config.hidden_size,
            config.heads,
            config.rope,
            qkv_bias=bool(config.attention_bias),
            head_norm=(lambda size: RMSNorm(size, config.rms_norm_eps)) if config.use_qk_norm else None,
        )
        return PreNormLayer(config, attention, config.make_mlp(index))
