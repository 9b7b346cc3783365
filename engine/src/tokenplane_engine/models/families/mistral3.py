"""Mistral 3's language model. Beside its vision tower, a checkpoint holds either a Mistral or a Ministral 3."""

from collections.abc import Mapping
from typing import Any

from tokenplane import UnsupportedError
from tokenplane_engine.models import CausalLM, Flag
from tokenplane_engine.models.families.ministral3 import Ministral3, Ministral3Config
from tokenplane_engine.models.families.mistral import Mistral, MistralConfig


class TiedMistralConfig(MistralConfig, frozen=True):
    tie_word_embeddings: Flag = True


class TiedMinistral3Config(Ministral3Config, frozen=True):
    tie_word_embeddings: Flag = True


class Ministral3BesideATower(Ministral3):
    config_class = TiedMinistral3Config
    has_vision_tower = True


class Mistral3(Mistral):
    model_types = ("mistral3",)
    config_class = TiedMistralConfig
    has_vision_tower = True
    onnx_operators = None

    @classmethod
    def for_text_config(cls, text_config: Mapping[str, Any]) -> type[CausalLM]:
        model_type = text_config.get("model_type", "mistral")
        if model_type not in Mistral.model_types + Ministral3.model_types:
            raise UnsupportedError(
                f"text_config's model_type {model_type!r:.40} is not supported: use mistral or ministral3"
            )
        return cls if model_type in Mistral.model_types else Ministral3BesideATower
