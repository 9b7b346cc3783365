"""Ministral 3: Mistral whose queries grow with their position, once it is past the context of its first training."""

from typing import Any, ClassVar

import attrs
import msgspec

from tokenplane_engine.layers.rope import PositionGain
from tokenplane_engine.models import Attention, AutoRule, Epsilon, GgufKeys, GgufLayout, LayerCount, Positions, Size
from tokenplane_engine.models.families.mistral import Mistral, MistralConfig
from tokenplane_engine.models.gguf.rope import original_context, rope_parameters
from tokenplane_engine.models.validation import validate

_USUAL_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384, "mscale": 1.0,
    "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip


class _QueryScaling(msgspec.Struct):
    llama_4_scaling_beta: Epsilon
    original_max_position_embeddings: Positions


class Ministral3Config(MistralConfig, frozen=True):
    vocab_size: Size = 131072
    num_hidden_layers: LayerCount = 34
    head_dim: Size | None = 128
    max_position_embeddings: Positions = 262144
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: int | None = None
    rope_parameters: Any = msgspec.field(default_factory=_USUAL_ROPE.copy)

    def make_attention(self, layer: int) -> Attention:
        attention = super().make_attention(layer)
        scaling = validate(self.rope_settings, _QueryScaling)
        gain = PositionGain(scaling.llama_4_scaling_beta, scaling.original_max_position_embeddings)
        attention.query_rope = attrs.evolve(self.rope, position_gain=gain)
        return attention


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    own = {
        "mscale": 1.0,
        "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier", 0),
        "llama_4_scaling_beta": keys.number("attention.temperature_scale", 0),
        "original_max_position_embeddings": original_context(keys),
    }
    return {"rope_parameters": rope_parameters(keys, keys.head_size) | own}


class Ministral3(Mistral):
    model_types: ClassVar[tuple[str, ...]] = ("ministral3",)
    config_class = Ministral3Config
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
    onnx_operators = None
    gguf_layout = GgufLayout("mistral3", settings=_gguf_settings, interleaved=True)
