"""Qwen2 MoE: Qwen2 with mixtures of experts, each beside a shared expert whose output is gated."""

from typing import ClassVar

from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Count,
    Flag,
    GatedMLP,
    GgufLayout,
    LayerCount,
    Linear,
    MixtureOfExperts,
    Module,
    PreNormLayer,
    RoutingRule,
    Size,
    Transformer,
    Value,
    ops,
)
from tokenplane_engine.models.families.qwen2 import Qwen2Config


class Qwen2MoeConfig(Qwen2Config, frozen=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 5632
    num_hidden_layers: LayerCount = 24
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16
    qkv_bias: Flag = True
    num_experts: Count = 60
    num_experts_per_tok: Size = 4
    norm_topk_prob: Flag = False
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    other_names: ClassVar = {"num_local_experts": "num_experts"}

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < (self.max_window_layers or 0)

    def routing(self, layer: int) -> RoutingRule | None:
        """Return how a layer chooses its experts, or None if it has one MLP."""
        if not self.num_experts or (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()):
            return None
        return RoutingRule(
            experts=self.num_experts, top_k=self.num_experts_per_tok, normalize=bool(self.norm_topk_prob)
        )


class GatedSharedMixture(MixtureOfExperts):
    def __init__(self, width: int, inner: int, shared_inner: int, activation: str, rule: RoutingRule) -> None:
        super().__init__(width, inner, activation, rule)
        self.shared_expert = GatedMLP(width, shared_inner, activation)
        self.shared_expert_gate = Linear(width, 1, quantize=False)

    def forward(self, x: Value) -> Value:
        gate = ops.broadcast(ops.sigmoid(self.shared_expert_gate(x)), x.width)
        return super().forward(x) + gate * self.shared_expert(x)


GGUF_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}


class Qwen2Moe(Transformer):
    model_types = ("qwen2_moe",)
    config_class = Qwen2MoeConfig
    tokenizer_rule = AutoRule(default_class="Qwen2Tokenizer")
    gguf_layout = GgufLayout("qwen2moe", names=GGUF_SHARED_EXPERT)
    config: Qwen2MoeConfig

    def make_layer(self, index: int) -> Module:
        config, width = self.config, self.config.hidden_size
        window = config.layer_window(index)
        attention = Attention(width, config.heads, config.rope, window=window, qkv_bias=bool(config.qkv_bias))
        if (rule := config.routing(index)) is None:
            return PreNormLayer(config, attention)
        inner, shared_inner = config.moe_intermediate_size, config.shared_expert_intermediate_size
        return PreNormLayer(config, attention, GatedSharedMixture(width, inner, shared_inner, config.activation, rule))
