"""OLMo 2: each block's norm comes after it, and queries and keys are normalised across all their heads."""

from typing import ClassVar

from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Epsilon,
    GatedMLP,
    GgufLayout,
    Module,
    RMSNorm,
    Rope,
    Size,
    Transformer,
    TransformerConfig,
    Value,
)


class Olmo2Config(TransformerConfig, frozen=True):
    vocab_size: Size = 50304
    rms_norm_eps: Epsilon = 1e-5

    def make_attention(self, rope: Rope, window: int | None = None) -> Attention:
        heads, bias = self.heads, bool(self.attention_bias)
        attention = Attention(self.hidden_size, heads, rope, window=window, qkv_bias=bias, output_bias=bias)
        attention.q_norm = RMSNorm(heads.queries * heads.size, self.rms_norm_eps)
        attention.k_norm = RMSNorm(heads.kv * heads.size, self.rms_norm_eps)
        return attention


class PostNormLayer(Module):
    def __init__(self, config: Olmo2Config, attention: Attention) -> None:
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.activation)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Value) -> Value:
        h = x + self.post_attention_layernorm(self.self_attn(x))
        return h + self.post_feedforward_layernorm(self.mlp(h))


class Olmo2(Transformer):
    model_types: ClassVar[tuple[str, ...]] = ("olmo2",)
    config_class = Olmo2Config
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
    gguf_layout = GgufLayout("olmo2")
    config: Olmo2Config

    def make_layer(self, index: int) -> Module:
        return PostNormLayer(self.config, self.config.make_attention(self.config.rope))
