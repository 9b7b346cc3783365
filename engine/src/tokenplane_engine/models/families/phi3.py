"""Phi-3 and Phi-4: Llama whose projections are packed, and whose long contexts use longrope."""

from typing import Any

import msgspec

from tokenplane_engine.models import (
    AttentionCore,
    AutoRule,
    Epsilon,
    GgufLayout,
    Linear,
    Module,
    PackedGatedMLP,
    PackedLinear,
    Positions,
    PreNormLayer,
    Rope,
    Size,
    Transformer,
    TransformerConfig,
    Value,
)


class Phi3Config(TransformerConfig, frozen=True):
    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: Any = 4096
    rms_norm_eps: Epsilon = 1e-5

    has_windows = True
    rotates_partly = True

    @property
    def rope(self) -> Rope:
        """The first checkpoints call longrope "su" or "yarn"."""
        settings = self.rope_settings
        if isinstance(settings, dict) and settings.get("rope_type", settings.get("type")) in ("su", "yarn"):
            return msgspec.structs.replace(self, rope_scaling=settings | {"rope_type": "longrope"}).rope
        return super().rope


class Phi3Attention(AttentionCore):
    def __init__(self, config: Phi3Config, layer: int) -> None:
        heads = config.heads
        super().__init__(heads, config.rope, window=config.window(layer, config.sliding_window))
        queries, keys = heads.queries * heads.size, heads.kv * heads.size
        self.qkv_proj = PackedLinear(config.hidden_size, {"q": queries, "k": keys, "v": keys})
        self.o_proj = Linear(queries, config.hidden_size)

    def forward(self, x: Value) -> Value:
        return self.o_proj(self.attend(*self.qkv_proj.split(x)))


_GGUF_NAMES = {
    "attn_q": "self_attn.qkv_proj.q",
    "attn_k": "self_attn.qkv_proj.k",
    "attn_v": "self_attn.qkv_proj.v",
    "ffn_up": "mlp.gate_up_proj",
}


class Phi3(Transformer):
    model_types = ("phi3",)
    config_class = Phi3Config
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
    gguf_layout = GgufLayout("phi3", settings=lambda keys: keys.windows(), names=_GGUF_NAMES)
    config: Phi3Config

    def make_layer(self, index: int) -> Module:
        config = self.config
        mlp = PackedGatedMLP(config.hidden_size, config.intermediate_size, config.activation)
        return PreNormLayer(config, Phi3Attention(config, index), mlp)
