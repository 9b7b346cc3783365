"""Gemma 2: norms before and after each block, a window in every other layer, and caps on scores and logits."""

import math
from typing import Any, ClassVar

from tokenplane import UnsupportedError
from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Factor,
    Flag,
    GatedMLP,
    GgufKeys,
    GgufLayout,
    InputEmbedding,
    LayerCount,
    Module,
    Positions,
    RMSNorm,
    Size,
    Transformer,
    TransformerConfig,
    Value,
    ZeroCenteredRMSNorm,
    ops,
)
from tokenplane_engine.models.config import activation_named


class Gemma2Config(TransformerConfig, frozen=True):
    vocab_size: Size = 256000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Positions = 8192
    tie_word_embeddings: Flag = True
    sliding_window: int | None = 4096
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Factor = 256
    attn_logit_softcapping: Factor | None = 50.0
    final_logit_softcapping: Factor | None = 30.0
    use_bidirectional_attention: Any = None

    has_windows = True
    norm_class: ClassVar[type[RMSNorm]] = ZeroCenteredRMSNorm

    @property
    def activation(self) -> str:
        return activation_named("hidden_activation", self.hidden_activation)

    def make_norm(self, size: int | None = None) -> RMSNorm:
        return self.norm_class(size or self.hidden_size, self.rms_norm_eps)


class GemmaLayer(Module):
    def __init__(self, config: Gemma2Config, attention: Module, inner: int | None = None) -> None:
        self.input_layernorm = config.make_norm()
        self.self_attn = attention
        self.post_attention_layernorm = config.make_norm()
        self.pre_feedforward_layernorm = config.make_norm()
        self.mlp = GatedMLP(config.hidden_size, inner or config.intermediate_size, config.activation)
        self.post_feedforward_layernorm = config.make_norm()

    def forward(self, x: Value) -> Value:
        h = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x)))
        return h + self.post_feedforward_layernorm(self.feed_forward(h))

    def feed_forward(self, h: Value) -> Value:
        return self.mlp(self.pre_feedforward_layernorm(h))


GGUF_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}


def gguf_query_scalar(keys: GgufKeys, layers_of_27b: int) -> int:
    """Files lack `query_pre_attn_scalar`. It is the heads' size in all but the 27B model, which its depth tells."""
    if keys.layers == layers_of_27b:
        return keys.size("embedding_length") // keys.size("attention.head_count")
    return keys.head_size


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    return keys.windows(period=2, default=4096) | {
        "query_pre_attn_scalar": gguf_query_scalar(keys, layers_of_27b=46),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }


class Gemma2(Transformer):
    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    config_class = Gemma2Config
    tokenizer_rule = AutoRule(default_class="GemmaTokenizer")
    gguf_layout = GgufLayout("gemma2", settings=_gguf_settings, names=GGUF_NAMES)
    config: Gemma2Config

    def __init__(self, config: Gemma2Config) -> None:
        if config.use_bidirectional_attention not in (None, False, "vision"):  # Text stays causal under "vision".
            raise UnsupportedError("use_bidirectional_attention is not supported: use a causal language model")
        super().__init__(config)
        self.embed_tokens = InputEmbedding(config.vocab_size, config.hidden_size, scale=math.sqrt(config.hidden_size))
        self.norm = config.make_norm()

    def make_layer(self, index: int) -> Module:
        config = self.config
        attention = Attention(
            config.hidden_size,
            config.heads,
            config.rope,
            window=config.window(index, config.sliding_window, default=index % 2 == 0),
            scale=config.query_pre_attn_scalar**-0.5,
            softcap=config.attn_logit_softcapping,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
        )
        return GemmaLayer(config, attention)

    def forward(self, tokens: Value) -> Value:
        return ops.softcap(super().forward(tokens), self.config.final_logit_softcapping)
