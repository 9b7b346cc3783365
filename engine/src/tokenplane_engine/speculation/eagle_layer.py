"""EAGLE-3's one decoder layer, which attends over a token's embedding joined with the feature before it."""

from collections.abc import Sequence

from tokenplane import Array, Buffer
from tokenplane_engine.loading.tensors import EMBEDDING
from tokenplane_engine.loading.weights import load_rotary
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.ops import Ops
from tokenplane_engine.speculation.drafter import Workshop
from tokenplane_engine.speculation.files import DrafterFiles

_NORMS = ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm")
_QKV = ("q_proj", "k_proj", "v_proj")


def expect_tensors(files: DrafterFiles, config: ModelConfig, draft_vocabulary: int) -> None:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for name in _NORMS:
        files.expect(f"{name}.weight", width)
    for name, outputs in zip(_QKV, (queries, keys, keys), strict=True):
        files.expect_linear(f"midlayer.self_attn.{name}", outputs, 2 * width, bias=config.qkv_bias)
    files.expect_linear("midlayer.self_attn.o_proj", width, queries, bias=config.output_bias)
    for name, outputs, inputs in (("gate_proj", inner, width), ("up_proj", inner, width), ("down_proj", width, inner)):
        files.expect_linear(f"midlayer.mlp.{name}", outputs, inputs, bias=config.mlp_bias)
    files.expect_linear("lm_head", draft_vocabulary, width, bias=False)


class EagleLayer:
    """It takes rows of "feature", and exposes "output", which is the feature of the next level."""

    def __init__(self, workshop: Workshop, files: DrafterFiles, config: ModelConfig) -> None:
        self.config = config
        self.vocab_map: Array | None = None
        self.head = files.projection(workshop, "lm_head", "logits")
        own = "embed_tokens.weight" in files
        self._embedding = files.upload(workshop, "embed_tokens.weight") if own else workshop.target.weights[EMBEDDING]
        self._rotary = load_rotary(workshop.device, config, workshop.cache.capacity)
        self._norms = [files.upload(workshop, f"{name}.weight") for name in _NORMS]
        # A product with two inputs joined is the sum of the products with each.
        self._of_token, self._of_feature = (
            [files.projection(workshop, f"midlayer.self_attn.{name}", f"{name}.{half}", columns) for name in _QKV]
            for half, columns in enumerate((slice(config.hidden_size), slice(config.hidden_size, None)))
        )
        self._o = files.projection(workshop, "midlayer.self_attn.o_proj", "o_proj")
        self._gate, self._up, self._down = (
            files.projection(workshop, f"midlayer.mlp.{name}", name) for name in ("gate_proj", "up_proj", "down_proj")
        )

    def forward(self, ops: Ops, caches: Sequence[tuple[Buffer, Buffer]]) -> Buffer:
        config, eps, (token_norm, feature_norm, mlp_norm, final_norm) = self.config, self.config.norm_eps, self._norms
        ops.scope = "eagle"
        feature = ops.take("feature", config.hidden_size)
        of_token = ops.project(ops.norm("token_norm", ops.embed(self._embedding), token_norm, eps), *self._of_token)
        of_feature = ops.project(ops.norm("feature_norm", feature, feature_norm, eps), *self._of_feature)
        qkv = [ops.add(*terms) for terms in zip(_QKV, of_token, of_feature, strict=True)]
        feature, attended = ops.keep_output_rows(feature, ops.attend(qkv, self._rotary, caches[0], config.windows[0]))

        hidden = ops.add("residual", feature, *ops.project(attended, self._o))
        gate, up = ops.project(ops.norm("mlp_norm", hidden, mlp_norm, eps), self._gate, self._up)
        (update,) = ops.project(ops.gate(config.activation, gate, up), self._down)
        x = ops.add_norm("final_norm", hidden, update, final_norm, eps)
        ops.expose("output", hidden)
        return ops.project(x, self.head)[0]
