"""SmolLM3: Llama in which every fourth layer has no rotary positions."""

from typing import Any

from tokenplane import checks
from tokenplane_engine.models import (
    Attention,
    Flag,
    GatedMLP,
    GgufKeys,
    GgufLayout,
    LayerCount,
    Module,
    Positions,
    PreNormLayer,
    Size,
    Transformer,
)
from tokenplane_engine.models.families.llama import LlamaConfig


class SmolLM3Config(LlamaConfig, frozen=True):
    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Positions = 32768
    rope_theta: Any = 2_000_000
    tie_word_embeddings: Flag = True
    use_sliding_window: Flag = False
    no_rope_layers: list[Flag] | None = None
    """Despite its name, it is 1 for each layer that rotates."""
    no_rope_layer_interval: Size = 4

    has_windows = True

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        layers = self.num_hidden_layers
        checks.require(len(self.no_rope_layers) >= layers, f"no_rope_layers must list {layers} layers")
        return bool(self.no_rope_layers[layer])


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    return {"no_rope_layers": keys.counts("attention.rope_pattern")} if "attention.rope_pattern" in keys else {}


class SmolLM3(Transformer):
    model_types = ("smollm3",)
    config_class = SmolLM3Config
    gguf_layout = GgufLayout("smollm3", settings=_gguf_settings, interleaved=True)
    config: SmolLM3Config

    def make_layer(self, index: int) -> Module:
        config, width = self.config, self.config.hidden_size
        rope = config.rope if config.rotates(index) else None
        window = config.window(index, config.sliding_window if config.use_sliding_window else None, default=not rope)
        bias = bool(config.attention_bias)
        attention = Attention(width, config.heads, rope, window=window, qkv_bias=bias, output_bias=bias)
        mlp = GatedMLP(width, config.intermediate_size, config.activation, bias=bool(config.mlp_bias))
        return PreNormLayer(config, attention, mlp)
