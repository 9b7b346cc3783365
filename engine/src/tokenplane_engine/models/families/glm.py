"""The first GLM-4 models: Llama that rotates half of each head, pairing each column with the next."""

from typing import Any, ClassVar

import numpy as np

from tokenplane_engine.graph.parameters import RowPart
from tokenplane_engine.layers.rope import pairs_to_halves
from tokenplane_engine.models import (
    Attention,
    AutoRule,
    Epsilon,
    Flag,
    GgufLayout,
    LayerCount,
    Linear,
    Module,
    PackedGatedMLP,
    Positions,
    PreNormLayer,
    Size,
    Transformer,
    TransformerConfig,
    Value,
)


class GlmConfig(TransformerConfig, frozen=True):
    vocab_size: Size = 151552
    intermediate_size: Size = 13696
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: Epsilon = 1.5625e-07
    attention_bias: Flag = True
    partial_rotary_factor: Any = 0.5

    rotates_partly = True


class InterleavedAttention(Attention):
    """Reorders the columns of each query and key head for `Rope`. Scores do not depend on that order."""

    def forward(self, x: Value) -> Value:
        queries, keys = self.reordered(self.q_proj, x), self.reordered(self.k_proj, x)
        return self.o_proj(self.attend(queries, keys, self.v_proj(x)))

    def reordered(self, projection: Linear, x: Value) -> Value:
        assert self.rope is not None
        outputs, size, rotated = projection.weight.shape[0], self.heads.size, self.rope.size
        rows = RowPart(outputs, lambda: np.add.outer(range(0, outputs, size), pairs_to_halves(size, rotated)).ravel())
        return projection.part(x, "reordered", rows)


class Glm(Transformer):
    model_types: ClassVar[tuple[str, ...]] = ("glm",)
    config_class = GlmConfig
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
    layer_class: ClassVar[type[PreNormLayer]] = PreNormLayer
    gguf_layout = GgufLayout("chatglm", names={"ffn_up": "mlp.gate_up_proj"})

    def make_layer(self, index: int) -> Module:
        config, width = self.config, self.config.hidden_size
        attention = InterleavedAttention(width, config.heads, config.rope, qkv_bias=bool(config.attention_bias))
        return self.layer_class(config, attention, PackedGatedMLP(width, config.intermediate_size, config.activation))
