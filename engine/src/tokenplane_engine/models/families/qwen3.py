"""Qwen3: Qwen2 with a norm on each query and key head, in the place of the biases."""

from tokenplane_engine.layers.attention import Attention
from tokenplane_engine.layers.norms import RMSNorm
from tokenplane_engine.models.families.llama import Llama, LlamaLayer
from tokenplane_engine.models.families.qwen2 import Qwen2Config
from tokenplane_engine.models.validation import Size
from tokenplane_engine.text.tokenizer_classes import AutoRule


class Qwen3Config(Qwen2Config, frozen=True):
    head_dim: Size | None = 128


class Qwen3(Llama):
    model_types = ("qwen3",)
    config_class = Qwen3Config
    tokenizer_rule = AutoRule(default_class="Qwen2Tokenizer")
    config: Qwen3Config

    def make_layer(self, index: int) -> LlamaLayer:
        return LlamaLayer(self.config, self.make_attention(self.config.layer_window(index)))

    def make_attention(self, window: int | None) -> Attention:
        config = self.config
        return Attention(
            config.hidden_size,
            config.heads,
            config.rope,
            window=window,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            head_norm=lambda size: RMSNorm(size, config.rms_norm_eps),
        )
