"""Qwen3.5's language model: Gated DeltaNet layers among attention layers whose outputs are gated."""

from typing import Any, ClassVar

from tokenplane import checks
from tokenplane_engine.layers.attention import GatedAttention
from tokenplane_engine.layers.recurrent import DeltaNetSizes, GatedDeltaNet
from tokenplane_engine.models import (
    AutoRule,
    CausalLM,
    DecoderLayers,
    GatedMLP,
    GgufKeys,
    GgufLayout,
    GgufTensors,
    InputEmbedding,
    Linear,
    Module,
    Positions,
    Size,
    TransformerConfig,
    Value,
    ZeroCenteredRMSNorm,
)
from tokenplane_engine.models.config import FULL_ATTENTION, RECURRENT, require_attention, require_silu
from tokenplane_engine.models.families.qwen3_vl_tower import Qwen35Tower
from tokenplane_engine.models.gguf.delta_net import group_value_heads
from tokenplane_engine.models.gguf.settings import recurrent_head_size


class Qwen35Config(TransformerConfig, frozen=True):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    max_position_embeddings: Positions = 32768
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    partial_rotary_factor: Any = 0.25
    full_attention_interval: Size | None = None
    linear_num_key_heads: Size | None = None
    linear_num_value_heads: Size | None = None
    linear_key_head_dim: Size | None = None
    linear_value_head_dim: Size | None = None
    linear_conv_kernel_dim: Size | None = None

    rotates_partly = True
    mrope_section: ClassVar[tuple[int, ...]] = (11, 11, 10)
    delta_net_class: ClassVar[type[GatedDeltaNet]] = GatedDeltaNet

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

    def make_mlp(self, layer: int) -> Module:
        return GatedMLP(self.hidden_size, self.intermediate_size, self.activation)


class Qwen35Layer(Module):
    def __init__(self, config: Qwen35Config, index: int) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = ZeroCenteredRMSNorm(width, eps)
        self.post_attention_layernorm = ZeroCenteredRMSNorm(width, eps)
        self.is_recurrent = config.layer_kind(index) in RECURRENT
        if self.is_recurrent:
            self.linear_attn = config.delta_net_class(width, config.delta_net, eps)
        else:
            self.self_attn = GatedAttention(
                width,
                config.heads,
                config.rope,
                bias=bool(config.attention_bias),
                head_norm=lambda size: ZeroCenteredRMSNorm(size, eps),
            )
        self.mlp = config.make_mlp(index)

    def forward(self, x: Value) -> Value:
        mixer = self.linear_attn if self.is_recurrent else self.self_attn
        h = x + mixer(self.input_layernorm(x))
        return h + self.mlp(self.post_attention_layernorm(h))


GGUF_NAMES = {
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_beta_alpha": "linear_attn.in_proj_ba",
}
GGUF_RENAMES = {"mamba.": "linear_attn."}


def gguf_delta_net(keys: GgufKeys) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "full_attention_interval": keys.size("full_attention_interval", 4),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": keys.size("ssm.time_step_rank"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": recurrent_head_size(keys),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
    }
    if "attention.recurrent_layers" in keys:
        recurrent = keys.counts("attention.recurrent_layers")
        settings["layer_types"] = ["linear_attention" if is_so else "full_attention" for is_so in recurrent]
    return settings


class Qwen35(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    config_class = Qwen35Config
    tokenizer_rule = AutoRule(imposed_class="Qwen3_5Tokenizer")
    text_only_tokenizer_rule = AutoRule(default_class="Qwen3_5Tokenizer")
    has_vision_tower = True
    vision_tower = Qwen35Tower
    onnx_operators: ClassVar[tuple[str, ...] | None] = ("LinearAttention",)
    gguf_layout = GgufLayout("qwen35", settings=gguf_delta_net, names=GGUF_NAMES, renames=GGUF_RENAMES)

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__(config)
        kinds = [config.layer_kind(index) for index in range(config.num_hidden_layers)]
        require_silu("hidden_act", config.hidden_act)
        require_attention("layer_types", kinds)
        self.embed_tokens = InputEmbedding(config.vocab_size, config.hidden_size)
        self.layers = DecoderLayers(Qwen35Layer(config, index) for index in range(len(kinds)))
        self.norm = ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.logits_size)

    def forward(self, tokens: Value) -> Value:
        h = self.layers(self.embed_tokens(tokens))
        return self.lm_head(self.norm(h))

    def from_gguf(self, tensors: GgufTensors, prefix: str) -> None:
        for name, net in self.find(GatedDeltaNet).items():
            # A file has one name for this matrix and for an attention layer's three.
            tensors.rename(name.replace("linear_attn", "self_attn.qkv_proj.weight"), net.in_proj_qkv.weight.name)
            group_value_heads(net, f"{name}.", tensors)
