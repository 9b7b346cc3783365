"""Qwen2: Llama with biases on the queries, keys and values, whose later layers may have sliding windows."""

from tokenplane import checks
from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Flag,
    GgufLayout,
    Module,
    Positions,
    PreNormLayer,
    Size,
    Transformer,
    TransformerConfig,
)


class Qwen2Config(TransformerConfig, frozen=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    max_position_embeddings: Positions = 32768
    num_key_value_heads: Size | None = 32
    use_sliding_window: Flag = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28

    has_windows = True

    def layer_window(self, layer: int) -> int | None:
        size = self.sliding_window if self.use_sliding_window else None
        if size is not None and self.layer_types is None:
            checks.require(self.max_window_layers is not None, "max_window_layers must be an integer, not null")
        return self.window(layer, size, default=self.slides_by_default(layer))

    def slides_by_default(self, layer: int) -> bool:
        """Despite its name, `max_window_layers` is the first layer that slides."""
        return layer >= (self.max_window_layers or 0)


class Qwen2(Transformer):
    model_types = ("qwen2",)
    config_class = Qwen2Config
    tokenizer_rule = AutoRule(imposed_class="Qwen2Tokenizer")
    onnx_operators = ()
    gguf_layout = GgufLayout("qwen2")
    config: Qwen2Config

    def make_layer(self, index: int) -> Module:
        config = self.config
        window = config.layer_window(index)
        attention = Attention(config.hidden_size, config.heads, config.rope, window=window, qkv_bias=True)
        return PreNormLayer(config, attention)
