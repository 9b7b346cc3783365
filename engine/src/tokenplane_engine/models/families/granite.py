"""Granite: Llama with a multiplier on its embeddings, its attention scores, its residual updates and its logits."""

from typing import Any, ClassVar

from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Factor,
    GatedMLP,
    GgufKeys,
    GgufLayout,
    Module,
    PreNormLayer,
    Rope,
    Transformer,
    Value,
)
from tokenplane_engine.models.families.llama import LlamaConfig


class GraniteConfig(LlamaConfig, frozen=True):
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    def make_attention(self, rope: Rope | None) -> Attention:
        bias, scale = bool(self.attention_bias), self.attention_multiplier
        return Attention(self.hidden_size, self.heads, rope, scale=scale, qkv_bias=bias, output_bias=bias)


class GraniteLayer(PreNormLayer):
    def __init__(self, config: GraniteConfig) -> None:
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.activation, bias=bool(config.mlp_bias))
        super().__init__(config, config.make_attention(config.rope), mlp)
        self.multiplier = config.residual_multiplier

    def forward(self, x: Value) -> Value:
        h = x + self.self_attn(self.input_layernorm(x)) * self.multiplier
        return h + self.mlp(self.post_attention_layernorm(h)) * self.multiplier


def gguf_multipliers(keys: GgufKeys, *, rotates: bool = True) -> dict[str, Any]:
    """In a file, a multiplier of 0 is no multiplier, and `rope.scaling.finetuned` says whether attention rotates."""
    keys.expect("rope.scaling.finetuned", rotates)
    return {
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1,
        "attention_multiplier": keys.number("attention.scale", 0) or keys.head_size**-0.5,
        "residual_multiplier": keys.number("residual_scale", 0) or 1,
        "logits_scaling": keys.number("logit_scale", 0) or 1,
    }


class Granite(Transformer):
    model_types: ClassVar[tuple[str, ...]] = ("granite",)
    config_class = GraniteConfig
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
    gguf_layout = GgufLayout("granite", settings=gguf_multipliers, interleaved=True)
    config: GraniteConfig

    def make_layer(self, index: int) -> Module:
        return GraniteLayer(self.config)

    def forward(self, tokens: Value) -> Value:
        h = self.layers(self.embed_tokens(tokens) * self.config.embedding_multiplier)
        return self.lm_head(self.norm(h)) * (1 / self.config.logits_scaling)
