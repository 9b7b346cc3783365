"""Mistral and Ministral: Llama with sliding windows, and with no biases."""

from tokenplane_engine.layers.attention import Attention
from tokenplane_engine.models.families.llama import Llama, LlamaConfig, LlamaLayer
from tokenplane_engine.models.validation import Positions, Size
from tokenplane_engine.text.tokenizer_classes import AutoRule


class MistralConfig(LlamaConfig, frozen=True):
    intermediate_size: Size = 14336
    max_position_embeddings: Positions = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: int | None = 4096


class Mistral(Llama):
    model_types = ("mistral", "ministral")
    config_class = MistralConfig
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend", honours_fix_mistral_regex=True)

    def make_layer(self, index: int) -> LlamaLayer:
        config = self.config
        window = config.window(index, config.sliding_window)
        return LlamaLayer(config, Attention(config.hidden_size, config.heads, config.rope, window=window))
