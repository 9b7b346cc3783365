"""Mistral and Ministral: Llama with sliding windows, and with no biases."""

from typing import ClassVar

from tokenplane_engine.models import (
    Attention,
    AutoRule,
    GgufKeys,
    GgufLayout,
    Module,
    Positions,
    PreNormLayer,
    Size,
    Transformer,
    TransformerConfig,
)


class MistralConfig(TransformerConfig, frozen=True):
    intermediate_size: Size = 14336
    max_position_embeddings: Positions = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: int | None = 4096

    has_windows = True

    def make_attention(self, layer: int) -> Attention:
        return Attention(self.hidden_size, self.heads, self.rope, window=self.window(layer, self.sliding_window))


def _is_mistral_in_gguf(keys: GgufKeys) -> bool:
    """The converter writes Mistral as "llama", and leaves its window out. Such a file runs as a Llama."""
    if keys.architecture == "llama":
        return keys.count("attention.sliding_window", 0) > 0 and not keys.count("expert_count", 0)
    return not keys.number("attention.temperature_scale", 0) and not keys.number("rope.scaling.yarn_log_multiplier", 0)


class Mistral(Transformer):
    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")
    config_class = MistralConfig
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend", honours_fix_mistral_regex=True)
    onnx_operators: ClassVar[tuple[str, ...] | None] = ()
    gguf_layout = GgufLayout(
        "llama", "mistral3", when=_is_mistral_in_gguf, settings=lambda keys: keys.windows(), interleaved=True
    )
    config: MistralConfig

    def make_layer(self, index: int) -> Module:
        return PreNormLayer(self.config, self.config.make_attention(index))
