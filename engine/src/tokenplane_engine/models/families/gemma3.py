"""Gemma 3's language model: Gemma 2 with norms on queries and keys, and a rotation for each type of layer."""

from typing import Any

from tokenplane import UnsupportedError
from tokenplane_engine.models import Attention, AutoRule, Factor, GgufKeys, GgufLayout, Module, Positions, Size
from tokenplane_engine.models.families.gemma2 import GGUF_NAMES, Gemma2, Gemma2Config, GemmaLayer, gguf_query_scalar
from tokenplane_engine.models.gguf.rope import rope_by_layer_type


class Gemma3Config(Gemma2Config, frozen=True):
    vocab_size: Size = 262208
    max_position_embeddings: Positions = 131072
    attn_logit_softcapping: Factor | None = None
    final_logit_softcapping: Factor | None = None
    rope_theta: Any = 1_000_000
    rope_local_base_freq: Any = 10_000
    sliding_window_pattern: Size = 6

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings  # It already counts the scaling.


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    return keys.windows(period=6) | {
        "query_pre_attn_scalar": gguf_query_scalar(keys, layers_of_27b=62),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "rope_parameters": rope_by_layer_type(keys, keys.head_size, sliding_theta=10_000),
    }


class Gemma3(Gemma2):
    model_types = ("gemma3",)
    config_class = Gemma3Config
    text_only_tokenizer_rule = AutoRule(default_class="GemmaTokenizer")
    has_vision_tower = True
    gguf_layout = GgufLayout("gemma3", settings=_gguf_settings, names=GGUF_NAMES)
    config: Gemma3Config

    def make_layer(self, index: int) -> Module:
        config = self.config
        if config.attn_logit_softcapping:  # transformers reads it and does not apply it, so it has no one right result.
            raise UnsupportedError("attn_logit_softcapping is not supported for gemma3: remove it")
        slides = config.slides(index, default=(index + 1) % config.sliding_window_pattern != 0)
        attention = Attention(
            config.hidden_size,
            config.heads,
            config.layer_rope(slides=slides, theta=config.rope_local_base_freq if slides else config.rope_theta),
            window=config.window(index, config.sliding_window, default=slides),
            scale=config.query_pre_attn_scalar**-0.5,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            head_norm=config.make_norm,
        )
        return GemmaLayer(config, attention)
