"""GPT-2: learnt positions, LayerNorm, and matrices that checkpoints store transposed."""

from typing import ClassVar

import numpy as np

from tokenplane import UnsupportedError, checks
from tokenplane_engine.models import (
    AttentionCore,
    AutoRule,
    CausalLM,
    DecoderLayers,
    Epsilon,
    Flag,
    GgufLayout,
    Heads,
    InputEmbedding,
    LayerCount,
    LayerNorm,
    Linear,
    ModelConfig,
    Module,
    PackedLinear,
    PositionEmbedding,
    Positions,
    Size,
    TensorNames,
    Value,
    Weight,
    ops,
    take_tensor,
)
from tokenplane_engine.models.config import activation_named


class Gpt2Config(ModelConfig, frozen=True):
    vocab_size: Size = 50257
    hidden_size: Size = 768
    max_position_embeddings: Positions = 1024
    tie_word_embeddings: Flag = True
    n_layer: LayerCount = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    scale_attn_weights: Flag = True
    scale_attn_by_inverse_layer_idx: Flag = False
    add_cross_attention: Flag = False

    other_names: ClassVar = {
        "n_embd": "hidden_size",
        "n_positions": "max_position_embeddings",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
    }


class Gpt2Attention(AttentionCore):
    def __init__(self, config: Gpt2Config, layer: int) -> None:
        width, heads = config.hidden_size, config.n_head
        checks.require(width % heads == 0, f"n_head {heads} must divide n_embd {width}")
        scale = (width // heads) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        super().__init__(Heads(heads, heads, width // heads), rope=None, scale=scale)
        self.c_attn = PackedLinear(width, {"q": width, "k": width, "v": width}, bias=True)
        self.c_proj = Linear(width, width, bias=True)

    def forward(self, x: Value) -> Value:
        return self.c_proj(self.attend(*self.c_attn.split(x)))


class Gpt2MLP(Module):
    def __init__(self, config: Gpt2Config) -> None:
        width, inner = config.hidden_size, config.n_inner or 4 * config.hidden_size
        self.activation = activation_named("activation_function", config.activation_function)
        self.c_fc = Linear(width, inner, bias=True)
        self.c_proj = Linear(inner, width, bias=True)

    def forward(self, x: Value) -> Value:
        return self.c_proj(ops.activation(self.activation, self.c_fc(x)))


class Gpt2Layer(Module):
    def __init__(self, config: Gpt2Config, index: int) -> None:
        self.ln_1 = LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.attn = Gpt2Attention(config, index)
        self.ln_2 = LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mlp = Gpt2MLP(config)

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        for name, linear in self.find(Linear).items():
            key, shape = f"{prefix}{name}.weight", linear.weight.shape
            if key in tensors and tensors[key].format:  # A quantised matrix is never stored transposed.
                continue
            stored = take_tensor(tensors, key, shape[::-1])
            tensors[key] = stored.mapped(lambda data: np.ascontiguousarray(data.T), shape)

    def forward(self, x: Value) -> Value:
        h = x + self.attn(self.ln_1(x))
        return h + self.mlp(self.ln_2(h))


class Gpt2(CausalLM):
    model_types = ("gpt2",)
    config_class = Gpt2Config
    tokenizer_rule = AutoRule(default_class="GPT2Tokenizer")
    tensor_names = TensorNames(
        prefix="transformer.",
        modules={"embed_tokens": "wte", "layers": "h", "norm": "ln_f"},
        unused=r"\.attn\.(masked_)?bias$",  # The causal mask.
    )
    gguf_layout = GgufLayout(
        "gpt2",
        settings=lambda keys: {
            "n_layer": keys.layers,
            "n_head": keys.size("attention.head_count"),
            "n_inner": keys.size("feed_forward_length"),
        },
        names={
            "position_embd": "wpe",
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
    )

    def __init__(self, config: Gpt2Config) -> None:
        super().__init__(config)
        if config.add_cross_attention:
            raise UnsupportedError("add_cross_attention is not supported: use a causal language model")
        self.embed_tokens = InputEmbedding(config.vocab_size, config.hidden_size)
        self.wpe = PositionEmbedding(config.max_position_embeddings, config.hidden_size)
        self.layers = DecoderLayers(Gpt2Layer(config, index) for index in range(config.n_layer))
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.lm_head = Linear(config.hidden_size, config.logits_size)

    def forward(self, tokens: Value) -> Value:
        h = self.layers(self.embed_tokens(tokens) + self.wpe(tokens))
        return self.lm_head(self.norm(h))
