"""OLMoE: OLMo 2's attention and a mixture of experts, each after a norm."""

from typing import Any, ClassVar

from tokenplane import UnsupportedError
from tokenplane_engine.models import (
    AutoRule,
    Flag,
    GgufLayout,
    LayerCount,
    MixtureOfExperts,
    Module,
    Positions,
    PreNormLayer,
    RoutingRule,
    Size,
    Transformer,
)
from tokenplane_engine.models.families.olmo2 import Olmo2Config


class OlmoeConfig(Olmo2Config, frozen=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 2048
    num_hidden_layers: LayerCount = 16
    num_attention_heads: Size = 16
    max_position_embeddings: Positions = 4096
    num_experts: Size = 64
    num_experts_per_tok: Size = 8
    norm_topk_prob: Flag = False
    clip_qkv: Any = None

    other_names: ClassVar = {"num_local_experts": "num_experts"}


class Olmoe(Transformer):
    model_types = ("olmoe",)
    config_class = OlmoeConfig
    tokenizer_rule = AutoRule(default_class="GPTNeoXTokenizer")
    gguf_layout = GgufLayout("olmoe")
    config: OlmoeConfig

    def make_layer(self, index: int) -> Module:
        config = self.config
        if config.clip_qkv is not None:
            raise UnsupportedError("clip_qkv is not supported")
        normalize = bool(config.norm_topk_prob)
        rule = RoutingRule(experts=config.num_experts, top_k=config.num_experts_per_tok, normalize=normalize)
        mlp = MixtureOfExperts(config.hidden_size, config.intermediate_size, config.activation, rule)
        return PreNormLayer(config, config.make_attention(config.rope), mlp)
