"""Qwen3.5 MoE's language model: Qwen3.5 with mixtures of experts, each beside a gated shared expert."""

from typing import ClassVar

from tokenplane_engine.models import AutoRule, GgufLayout, LayerCount, Module, RoutingRule, Size
from tokenplane_engine.models.families.qwen2_moe import GGUF_SHARED_EXPERT, GatedSharedMixture
from tokenplane_engine.models.families.qwen3_5 import GGUF_NAMES, GGUF_RENAMES, Qwen35, Qwen35Config, gguf_delta_net


class Qwen35MoeConfig(Qwen35Config, frozen=True):
    hidden_size: Size = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    other_names: ClassVar = {"num_local_experts": "num_experts"}

    def make_mlp(self, layer: int) -> Module:
        return self.make_mixture(normalize=True)

    def make_mixture(self, *, normalize: bool) -> Module:
        rule = RoutingRule(experts=self.num_experts, top_k=self.num_experts_per_tok, normalize=normalize)
        inner, shared_inner = self.moe_intermediate_size, self.shared_expert_intermediate_size
        return GatedSharedMixture(self.hidden_size, inner, shared_inner, self.activation, rule)


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe",)
    config_class = Qwen35MoeConfig
    text_only_tokenizer_rule = AutoRule(imposed_class="Qwen3_5Tokenizer")
    onnx_operators = None
    gguf_layout = GgufLayout(
        "qwen35moe", settings=gguf_delta_net, names=GGUF_NAMES | GGUF_SHARED_EXPERT, renames=GGUF_RENAMES
    )
