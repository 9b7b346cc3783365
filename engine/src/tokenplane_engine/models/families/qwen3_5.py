"""Qwen3.5's language model: Gated DeltaNet layers among attention layers whose outputs are gated."""

from typing import Any

from tokenplane import checks
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.attention import GatedAttention
from tokenplane_engine.layers.embedding import InputEmbedding
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.mlp import GatedMLP
from tokenplane_engine.layers.module import DecoderLayers, Module
from tokenplane_engine.layers.norms import ZeroCenteredRMSNorm
from tokenplane_engine.layers.recurrent import DeltaNetSizes, GatedDeltaNet
from tokenplane_engine.models.causal_lm import CausalLM
from tokenplane_engine.models.config import (
    FULL_ATTENTION,
    RECURRENT,
    TransformerConfig,
    require_attention,
    require_silu,
)
from tokenplane_engine.models.validation import Flag, Positions, Size
from tokenplane_engine.text.tokenizer_classes import AutoRule


class Qwen35Config(TransformerConfig, frozen=True):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    max_position_embeddings: Positions = 32768
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    attention_bias: Flag = False
    partial_rotary_factor: Any = 0.25
    full_attention_interval: Size | None = None
    linear_num_key_heads: Size | None = None
    linear_num_value_heads: Size | None = None
    linear_key_head_dim: Size | None = None
    linear_value_head_dim: Size | None = None
    linear_conv_kernel_dim: Size | None = None

    rotates_partly = True
    mrope_section = (11, 11, 10)

    def layer_kind(self, layer: int) -> str:
        ends_interval = (layer + 1) % (self.full_attention_interval or 4) == 0
        default = "full_attention" if ends_interval else "linear_attention"
        return self.layer_type(layer, FULL_ATTENTION + RECURRENT) or default

    @property
    def delta_net(self) -> DeltaNetSizes:
        sizes = DeltaNetSizes(
            key_heads=self.linear_num_key_heads or 16,
            value_heads=self.linear_num_value_heads or 32,
            key_size=self.linear_key_head_dim or 128,
            value_size=self.linear_value_head_dim or 128,
            conv_taps=self.linear_conv_kernel_dim or 4,
        )
        checks.require(
            sizes.value_heads % sizes.key_heads == 0,
            f"linear_num_key_heads {sizes.key_heads} must divide the {sizes.value_heads} value heads",
        )
        return sizes


class Qwen35Layer(Module):
    def __init__(self, config: Qwen35Config, kind: str) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = ZeroCenteredRMSNorm(width, eps)
        self.post_attention_layernorm = ZeroCenteredRMSNorm(width, eps)
        self.is_recurrent = kind in RECURRENT
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet(width, config.delta_net, eps)
        else:
            self.self_attn = GatedAttention(
                width,
                config.heads,
                config.rope,
                bias=bool(config.attention_bias),
                head_norm=lambda size: ZeroCenteredRMSNorm(size, eps),
            )
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Value) -> Value:
        mixer = self.linear_attn if self.is_recurrent else self.self_attn
        h = x + mixer(self.input_layernorm(x))
        return h + self.mlp(self.post_attention_layernorm(h))


class Qwen35(CausalLM):
    model_types = ("qwen3_5",)
    config_class = Qwen35Config
    tokenizer_rule = AutoRule(imposed_class="Qwen3_5Tokenizer")
    text_only_tokenizer_rule = AutoRule(default_class="Qwen3_5Tokenizer")
    has_vision_tower = True
    onnx_operators = ("LinearAttention",)

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__(config)
        kinds = [config.layer_kind(index) for index in range(config.num_hidden_layers)]
        require_silu("hidden_act", config.hidden_act)
        require_attention("layer_types", kinds)
        self.embed_tokens = InputEmbedding(config.vocab_size, config.hidden_size)
        self.layers = DecoderLayers(Qwen35Layer(config, kind) for kind in kinds)
        self.norm = ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.logits_size)

    def forward(self, tokens: Value) -> Value:
        h = self.layers(self.embed_tokens(tokens))
        return self.lm_head(self.norm(h))
