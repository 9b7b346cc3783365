"""Qwen3-VL's language model: Qwen3 with positions of three axes, whose first layers add a picture's features."""

from typing import Any

from tokenplane import checks
from tokenplane_engine.layers.embedding import deepstack_features
from tokenplane_engine.models import Attention, GgufKeys, GgufLayout, Module, Positions, PreNormLayer, Value
from tokenplane_engine.models.families.qwen3 import Qwen3, Qwen3Config, qwen3_attention
from tokenplane_engine.models.families.qwen3_vl_tower import Qwen3VLTower
from tokenplane_engine.models.validation import Section


class Qwen3VLConfig(Qwen3Config, frozen=True):
    max_position_embeddings: Positions = 128000
    rope_theta: Any = 500_000
    vision_config: Section = None

    mrope_section = (24, 20, 20)

    @property
    def deepstack_levels(self) -> int:
        """How many levels of features the vision tower gives."""
        layers = self.num_hidden_layers
        levels = (self.vision_config or {}).get("deepstack_visual_indexes")
        if levels is None:
            return min(3, layers - 1)
        checks.require(
            isinstance(levels, list) and len(levels) < layers,
            f"deepstack_visual_indexes must list fewer features than the {layers} layers, not {levels!r:.60}",
        )
        return len(levels)


class DeepstackLayer(PreNormLayer):
    def __init__(self, config: Qwen3VLConfig, attention: Attention, level: int) -> None:
        super().__init__(config, attention)
        self.level = level

    def forward(self, x: Value) -> Value:
        h = x + self.self_attn(self.input_layernorm(x))
        return h + (self.mlp(self.post_attention_layernorm(h)) + deepstack_features(self.level, h))


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    levels = keys.count("n_deepstack_layers", 0)
    checks.require(levels < keys.layers, f"n_deepstack_layers {levels} must be below the {keys.layers} layers")
    return {"vision_config": {"deepstack_visual_indexes": list(range(levels))}}  # Only their number matters.


class Qwen3VL(Qwen3):
    model_types = ("qwen3_vl",)
    config_class = Qwen3VLConfig
    has_vision_tower = True
    vision_tower = Qwen3VLTower
    gguf_layout = GgufLayout("qwen3vl", settings=_gguf_settings)
    config: Qwen3VLConfig

    def make_layer(self, index: int) -> Module:
        attention = qwen3_attention(self.config, window=None)
        if index < self.config.deepstack_levels:
            return DeepstackLayer(self.config, attention, level=index)
        return PreNormLayer(self.config, attention)
