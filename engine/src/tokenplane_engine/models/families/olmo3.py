"""OLMo 3: OLMo 2 with a window in three layers of four. Only the others' rotations are scaled."""

from typing import Any

from tokenplane_engine.models import GgufKeys, GgufLayout, Module, Rope
from tokenplane_engine.models.families.olmo2 import Olmo2, Olmo2Config, PostNormLayer
from tokenplane_engine.models.gguf.rope import rope_by_layer_type


class Olmo3Config(Olmo2Config, frozen=True):
    rope_theta: Any = 500_000
    sliding_window: int | None = 4096

    has_windows = True

    @property
    def rope(self) -> Rope:
        return self.layer_rope(slides=False, theta=self.rope_theta)


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    rope = rope_by_layer_type(keys, keys.head_size, sliding_theta=keys.number("rope.freq_base", 10_000))
    return keys.windows(period=4) | {"rope_parameters": rope}


class Olmo3(Olmo2):
    model_types = ("olmo3",)
    config_class = Olmo3Config
    gguf_layout = GgufLayout(
        "olmo2", when=lambda keys: keys.count("attention.sliding_window", 0) > 0, settings=_gguf_settings
    )

    def make_layer(self, index: int) -> Module:
        config = self.config
        slides = config.slides(index, default=(index + 1) % 4 != 0)
        rope = config.layer_rope(slides=slides, theta=config.rope_theta)
        window = config.window(index, config.sliding_window, default=slides)
        return PostNormLayer(config, config.make_attention(rope, window))
