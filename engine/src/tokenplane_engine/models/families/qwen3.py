"""Qwen3: Qwen2 with a norm on each query and key head, in the place of the biases."""

from typing import ClassVar

from tokenplane_engine.models import (
    Attention,
    AutoRule,
    GgufLayout,
    Module,
    PreNormLayer,
    RMSNorm,
    Size,
    Transformer,
    TransformerConfig,
)
from tokenplane_engine.models.families.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True):
    head_dim: Size | None = 128


def qwen3_attention(config: TransformerConfig, window: int | None) -> Attention:
    return Attention(
        config.hidden_size,
        config.heads,
        config.rope,
        window=window,
        qkv_bias=bool(config.attention_bias),
        output_bias=bool(config.attention_bias),
        head_norm=lambda size: RMSNorm(size, config.rms_norm_eps),
    )


class Qwen3(Transformer):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    config_class = Qwen3Config
    tokenizer_rule = AutoRule(default_class="Qwen2Tokenizer")
    onnx_operators = ()
    gguf_layout = GgufLayout("qwen3")
    config: Qwen3Config

    def make_layer(self, index: int) -> Module:
        return PreNormLayer(self.config, qwen3_attention(self.config, self.config.layer_window(index)))
