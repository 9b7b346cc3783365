"""Llama: layers of rotary attention and a gated MLP, each after an RMS norm."""

from typing import ClassVar

from tokenplane import UnsupportedError
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.attention import Attention
from tokenplane_engine.layers.embedding import InputEmbedding
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.mlp import GatedMLP
from tokenplane_engine.layers.module import DecoderLayers, Module
from tokenplane_engine.layers.norms import RMSNorm
from tokenplane_engine.models.causal_lm import CausalLM
from tokenplane_engine.models.config import TransformerConfig
from tokenplane_engine.models.validation import Flag


class LlamaConfig(TransformerConfig, frozen=True):
    attention_bias: Flag = False
    mlp_bias: Flag = False
    sliding_window: int | None = None


class LlamaLayer(Module):
    def __init__(self, config: LlamaConfig, attention: Attention, *, mlp_bias: bool = False) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.activation, bias=mlp_bias)

    def forward(self, x: Value) -> Value:
        h = x + self.self_attn(self.input_layernorm(x))
        return h + self.mlp(self.post_attention_layernorm(h))


class Llama(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    config_class = LlamaConfig
    onnx_operators = ()
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.embed_tokens = InputEmbedding(config.vocab_size, config.hidden_size)
        self.layers = DecoderLayers(self.make_layer(index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.logits_size)

    def make_layer(self, index: int) -> LlamaLayer:
        config = self.config
        if config.window(index, config.sliding_window):
            # transformers slides such a model's cache but not its mask, so it has no one right result.
            raise UnsupportedError("sliding_window is not supported for llama: remove it, or use model_type mistral")
        bias = bool(config.attention_bias)
        attention = Attention(config.hidden_size, config.heads, config.rope, qkv_bias=bias, output_bias=bias)
        return LlamaLayer(config, attention, mlp_bias=bool(config.mlp_bias))

    def forward(self, tokens: Value) -> Value:
        h = self.layers(self.embed_tokens(tokens))
        return self.lm_head(self.norm(h))
