"""Qwen3 MoE: Qwen3 with mixtures of experts."""

from tokenplane_engine.models import (
    AutoRule,
    Count,
    GgufLayout,
    MixtureOfExperts,
    Module,
    PreNormLayer,
    Size,
    Transformer,
)
from tokenplane_engine.models.families.qwen2_moe import Qwen2MoeConfig
from tokenplane_engine.models.families.qwen3 import qwen3_attention


class Qwen3MoeConfig(Qwen2MoeConfig, frozen=True):
    intermediate_size: Size = 6144
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 4
    num_experts: Count = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    shared_expert_intermediate_size: Count = 0  # There is no shared expert, whatever this says.

    def slides_by_default(self, layer: int) -> bool:
        return True


class Qwen3Moe(Transformer):
    model_types = ("qwen3_moe",)
    config_class = Qwen3MoeConfig
    tokenizer_rule = AutoRule(default_class="Qwen2Tokenizer")
    gguf_layout = GgufLayout(
        "qwen3moe", settings=lambda keys: {"norm_topk_prob": keys.flag("expert_weights_norm", default=True)}
    )
    config: Qwen3MoeConfig

    def make_layer(self, index: int) -> Module:
        config = self.config
        rule = config.routing(index)
        mlp = (
            MixtureOfExperts(config.hidden_size, config.moe_intermediate_size, config.activation, rule)
            if rule
            else None
        )
        return PreNormLayer(config, qwen3_attention(config, config.layer_window(index)), mlp)
