"""EAGLE-3's networks: the mixer of the target's features, and the decoder layer over a token and a feature."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Array, Buffer
from tokenplane_engine.checkpoints.tensors import EMBEDDING, Weight
from tokenplane_engine.models.ops import Ops, Projection, RowOps
from tokenplane_engine.speculation.drafter import DrafterContext
from tokenplane_engine.speculation.eagle_config import EagleConfig
from tokenplane_engine.speculation.files import DrafterFiles
from tokenplane_engine.speculation.network import Network
from tokenplane_engine.weights.upload import load_rotary

_NORMS = ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm")
_QKV = ("q_proj", "k_proj", "v_proj")
_HEAD_NORMS = ("q_norm", "k_norm")


def expect_tensors(files: DrafterFiles, eagle: EagleConfig, target_width: int) -> None:
    config = eagle.layer
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for name in _NORMS:
        files.expect(f"{name}.weight", width)
    for name, outputs in zip(_QKV, (queries, keys, keys), strict=True):
        files.expect_linear(f"midlayer.self_attn.{name}", outputs, 2 * width, bias=config.qkv_bias)
    files.expect_linear("midlayer.self_attn.o_proj", width, queries, bias=config.output_bias)
    for name, outputs, inputs in (("gate_proj", inner, width), ("up_proj", inner, width), ("down_proj", width, inner)):
        files.expect_linear(f"midlayer.mlp.{name}", outputs, inputs, bias=config.mlp_bias)
    for name in _HEAD_NORMS if config.qk_norm else ():
        files.expect(f"midlayer.self_attn.{name}.weight", config.head_size)
    files.expect_linear("lm_head", eagle.vocab_size, width, bias=False)

    joined_width = len(eagle.taps) * target_width
    files.expect_linear("fc", width, joined_width, bias=False)
    if eagle.norm_before_fc:
        files.expect("input_norm.weight", joined_width)
    for index in range(len(eagle.taps)) if eagle.fc_norm else ():
        files.expect(f"fc_norm.{index}.weight", target_width)


def as_decoder_layer(files: DrafterFiles) -> dict[str, Weight]:
    """The layer's weights, with the norms of its two inputs joined into the one that a decoder's layer has."""
    weights = files.weights()
    joined = np.concatenate([weights[f"{name}.weight"].load().astype(np.float32) for name in _NORMS[:2]])
    return weights | {"midlayer.input_layernorm.weight": Weight.of(joined)}


class FeatureMixer:
    """Projects the target's features, one from each tapped layer, to the one that the drafter's layer takes."""

    def __init__(self, workshop: DrafterContext, files: DrafterFiles, eagle: EagleConfig) -> None:
        self._eps = eagle.layer.norm_eps
        self._network = Network(workshop, self._emit)
        # Each part is a norm, if there is one, and the columns of `fc` that follow it.
        self._parts: list[tuple[Buffer | None, Projection]] = []
        if eagle.fc_norm:
            width = workshop.target.config.hidden_size
            for index in range(len(eagle.taps)):
                fc = files.projection(workshop, "fc", f"fc.{index}", slice(index * width, (index + 1) * width))
                self._parts.append((files.constant(workshop, f"fc_norm.{index}.weight"), fc))
        else:
            norm = files.constant(workshop, "input_norm.weight") if eagle.norm_before_fc else None
            self._parts.append((norm, files.projection(workshop, "fc", "fc")))

    def mix(self, features: list[Array]) -> Array:
        parts = np.hsplit(np.hstack(features), len(self._parts))
        given = {f"part_{index}": part for index, part in enumerate(parts)}
        return self._network.run((), **given).exposed["feature"]

    def _emit(self, ops: RowOps) -> list[Buffer]:
        total = None
        for index, (norm, fc) in enumerate(self._parts):
            x = ops.take(f"part_{index}", fc.weight.shape[1])
            if norm:
                x = ops.norm("fc_norm", x, norm, self._eps)
            (product,) = ops.project(x, fc)
            total = product if total is None else ops.add("fc_sum", total, product)
        assert total is not None
        ops.expose("feature", total)
        return []


class EagleLayer:
    """It takes rows of "feature", and exposes "output", which is the feature of the next level."""

    def __init__(self, workshop: DrafterContext, files: DrafterFiles, eagle: EagleConfig) -> None:
        self._eagle = eagle
        self.config = config = eagle.layer
        self.vocab_map: Array | None = None
        self.head = files.projection(workshop, "lm_head", "logits")
        own = "embed_tokens.weight" in files
        self._embedding = files.matrix(workshop, "embed_tokens.weight") if own else workshop.target.weights[EMBEDDING]
        self._rotary = load_rotary(workshop.device, config, workshop.cache.capacity)
        self._norms = [files.constant(workshop, f"{name}.weight") for name in _NORMS]
        self._head_norms = {
            name: files.constant(workshop, f"midlayer.self_attn.{name}.weight")
            for name in _HEAD_NORMS
            if config.qk_norm
        }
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
        normed_feature = ops.norm("feature_norm", feature, feature_norm, eps)
        of_feature = ops.project(normed_feature, *self._of_feature)
        qkv = [ops.add(*terms) for terms in zip(_QKV, of_token, of_feature, strict=True)]
        for (name, weight), x in zip(self._head_norms.items(), qkv, strict=False):
            ops.norm_heads(name, x, weight, eps)
        residual = normed_feature if self._eagle.norm_before_residual else feature
        residual, attended = ops.keep_output_rows(residual, ops.attend(qkv, self._rotary, caches[0], config.windows[0]))

        hidden = ops.add("residual", residual, *ops.project(attended, self._o))
        gate, up = ops.project(ops.norm("mlp_norm", hidden, mlp_norm, eps), self._gate, self._up)
        (update,) = ops.project(ops.gate(config.activation, gate, up), self._down)
        x = ops.add_norm("final_norm", hidden, update, final_norm, eps)
        ops.expose("output", x if self._eagle.norm_output else hidden)
        return ops.project(x, self.head)[0]
