"""Llama: layers of rotary attention and a gated MLP, each after an RMS norm."""

from typing import ClassVar

from tokenplane_engine.models import (
    Attention,
    Flag,
    GatedMLP,
    GgufLayout,
    Module,
    PreNormLayer,
    Transformer,
    TransformerConfig,
)


class LlamaConfig(TransformerConfig, frozen=True):
    mlp_bias: Flag = False


class Llama(Transformer):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    config_class = LlamaConfig
    onnx_operators: ClassVar[tuple[str, ...] | None] = ()
    gguf_layout = GgufLayout("llama", interleaved=True)
    config: LlamaConfig

    def make_layer(self, index: int) -> Module:
        config = self.config
        bias = bool(config.attention_bias)
        attention = Attention(config.hidden_size, config.heads, config.rope, qkv_bias=bias, output_bias=bias)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.activation, bias=bool(config.mlp_bias))
        return PreNormLayer(config, attention, mlp)
