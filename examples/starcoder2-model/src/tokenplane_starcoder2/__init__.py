"""StarCoder2: rotary attention with a sliding window, LayerNorm, and an MLP with no gate."""

from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Epsilon,
    Flag,
    LayerCount,
    LayerNorm,
    Linear,
    Module,
    Positions,
    Size,
    Transformer,
    TransformerConfig,
    Value,
    ops,
)


class Starcoder2Config(TransformerConfig, frozen=True):
    vocab_size: Size = 49152
    hidden_size: Size = 3072
    intermediate_size: Size = 12288
    num_hidden_layers: LayerCount = 30
    num_attention_heads: Size = 24
    num_key_value_heads: Size | None = 2
    max_position_embeddings: Positions = 4096
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: Flag = True
    norm_epsilon: Epsilon = 1e-5
    use_bias: Flag = True

    has_windows = True


class Starcoder2MLP(Module):
    def __init__(self, config: Starcoder2Config) -> None:
        self.activation = config.activation
        self.c_fc = Linear(config.hidden_size, config.intermediate_size, bias=bool(config.use_bias))
        self.c_proj = Linear(config.intermediate_size, config.hidden_size, bias=bool(config.use_bias))

    def forward(self, x: Value) -> Value:
        return self.c_proj(ops.activation(self.activation, self.c_fc(x)))


class Starcoder2Layer(Module):
    def __init__(self, config: Starcoder2Config, index: int) -> None:
        width, bias = config.hidden_size, bool(config.use_bias)
        window = config.window(index, config.sliding_window)
        self.input_layernorm = LayerNorm(width, config.norm_epsilon)
        self.self_attn = Attention(width, config.heads, config.rope, window=window, qkv_bias=bias, output_bias=bias)
        self.post_attention_layernorm = LayerNorm(width, config.norm_epsilon)
        self.mlp = Starcoder2MLP(config)

    def forward(self, x: Value) -> Value:
        h = x + self.self_attn(self.input_layernorm(x))
        return h + self.mlp(self.post_attention_layernorm(h))


class Starcoder2(Transformer):
    model_types = ("starcoder2",)
    config_class = Starcoder2Config
    tokenizer_rule = AutoRule(default_class="GPT2Tokenizer")
    config: Starcoder2Config

    def __init__(self, config: Starcoder2Config) -> None:
        super().__init__(config)
        self.norm = LayerNorm(config.hidden_size, config.norm_epsilon)

    def make_layer(self, index: int) -> Module:
        return Starcoder2Layer(self.config, index)
