"""Gemma 4's language model: Gemma 3 with an embedding for each layer, layers that share a cache, and experts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import msgspec
import numpy as np

from tokenplane import UnsupportedError, checks
from tokenplane_engine.layers.embedding import ExtraEmbedding
from tokenplane_engine.layers.experts import Routes
from tokenplane_engine.layers.module import ModuleList
from tokenplane_engine.models import (
    AttentionCore,
    AutoRule,
    Count,
    Experts,
    Factor,
    Flag,
    GgufKeys,
    GgufLayout,
    GgufTensors,
    Heads,
    LayerCount,
    Linear,
    Module,
    PackedLinear,
    Parameter,
    Positions,
    RMSNorm,
    Rope,
    RoutingRule,
    Size,
    Value,
    Weight,
    ops,
    take_tensor,
)
from tokenplane_engine.models.families.gemma2 import GGUF_NAMES, Gemma2, Gemma2Config, GemmaLayer
from tokenplane_engine.models.gguf.rope import rope_by_layer_type

_USUAL_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class LayerSizes(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(Gemma2Config, frozen=True):
    vocab_size: Size = 262144
    num_hidden_layers: LayerCount = 30
    max_position_embeddings: Positions = 131072
    sliding_window: int | None = 512
    final_logit_softcapping: Factor | None = None
    rope_parameters: Any = msgspec.field(default_factory=_USUAL_ROPE.copy)
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, LayerSizes] | None = None
    attention_k_eq_v: Flag = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: Flag = False
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: Flag = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    norm_class: ClassVar[type[RMSNorm]] = RMSNorm

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    def is_local(self, layer: int) -> bool:
        """Whether a layer slides. The last one never does."""
        return self.slides(layer, default=(layer + 1) % 6 != 0) and layer + 1 < self.num_hidden_layers

    def layer_heads(self, layer: int) -> Heads:
        own = LayerSizes()
        if self.per_layer_config is not None:
            own = {key.lstrip("0"): sizes for key, sizes in self.per_layer_config.items()}.get(str(layer or ""), own)
        elif not self.is_local(layer):
            own = LayerSizes(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        given = {key: size for key, size in msgspec.structs.asdict(own).items() if size}
        return msgspec.structs.replace(self, **given).heads


class Gemma4Attention(AttentionCore):
    rope: Rope
    q_norm: Module

    def __init__(self, config: Gemma4Config, layer: int, source: AttentionCore | None) -> None:
        """With a `source`, it has no keys and values of its own, and attends over that earlier layer's."""
        heads, slides = config.layer_heads(layer), config.is_local(layer)
        rope = config.layer_rope(slides=slides, theta=10_000 if slides else 1_000_000, head_size=heads.size)
        window = config.window(layer, config.sliding_window) if slides else None
        super().__init__(heads, rope, window=window, scale=1.0)
        width, bias = config.hidden_size, bool(config.attention_bias)
        self.eps = config.rms_norm_eps
        self.q_proj = Linear(width, heads.queries * heads.size, bias=bias)
        self.q_norm = config.make_norm(heads.size)
        self.o_proj = Linear(heads.queries * heads.size, width, bias=bias)
        self.k_proj = self.v_proj = None
        if source:
            checks.require(
                source.heads == heads, f"per_layer_config gives layer {layer} other heads than its cache has"
            )
            self.cache = source.cache
        else:
            self.k_proj = Linear(width, heads.kv * heads.size, bias=bias)
            self.k_norm = config.make_norm(heads.size)
            if slides or not config.attention_k_eq_v:
                self.v_proj = Linear(width, heads.kv * heads.size, bias=bias)

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        if self.k_proj is None:  # Checkpoints hold them all the same.
            for name in ("k_proj", "v_proj", "k_norm"):
                tensors.pop(f"{prefix}{name}.weight", None)

    def forward(self, x: Value) -> Value:
        queries = self.q_proj(x)
        if self.k_proj is None:
            return self.o_proj(ops.attention(self.rope.rotate(self.q_norm(queries)), self.cache, self.scale))
        keys = self.k_proj(x)
        values = self.v_proj(x) if self.v_proj else keys
        values = ops.rms_norm(values, Parameter.full((self.heads.size,), 1.0), self.eps)
        return self.o_proj(self.attend(queries, keys, values))


class Gemma4Router(Module):
    def __init__(self, width: int, rule: RoutingRule, eps: float) -> None:
        self.rule = rule
        self.eps = eps
        self.scale = Parameter((width,))
        self.proj = Linear(width, rule.experts, quantize=False)
        self.per_expert_scale = Parameter((rule.experts,), keep_float32=True)

    def route(self, x: Value) -> Routes:
        weight = self.scale.mapped(lambda scale: scale.astype(np.float32) * len(scale) ** -0.5)
        return Routes(self.proj(ops.rms_norm(x, weight, self.eps)), self.rule, scales=self.per_expert_scale)


class Gemma4Layer(GemmaLayer):
    def __init__(self, config: Gemma4Config, attention: Gemma4Attention) -> None:
        is_wide = config.use_double_wide_mlp and attention.k_proj is None
        super().__init__(config, attention, config.intermediate_size * (2 if is_wide else 1))
        width = config.hidden_size
        self.layer_scalar = Parameter((1,))
        if size := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = Linear(width, size)
            self.per_layer_projection = Linear(size, width)
            self.post_per_layer_input_norm = config.make_norm()
        self.experts = None
        if config.enable_moe_block:
            count, top_k, inner = config.num_experts, config.top_k_experts, config.moe_intermediate_size
            if not (count and top_k and inner):
                raise UnsupportedError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
            self.router = Gemma4Router(width, RoutingRule(experts=count, top_k=top_k), config.rms_norm_eps)
            self.experts = Experts(width, inner, count, config.activation)
            self.post_feedforward_layernorm_1 = config.make_norm()
            self.pre_feedforward_layernorm_2 = config.make_norm()
            self.post_feedforward_layernorm_2 = config.make_norm()

    def forward(self, x: Value, own_input: Value | None = None) -> Value:
        h = super().forward(x)
        if own_input:
            gated = ops.activation(self.mlp.activation, self.per_layer_input_gate(h)) * own_input
            h = h + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return h * self.layer_scalar.rearranged("repeated", (h.width,), lambda scalar: scalar.repeat(x.width))

    def feed_forward(self, h: Value) -> Value:
        dense = super().feed_forward(h)
        if self.experts is None:
            return dense
        routed = self.experts(self.pre_feedforward_layernorm_2(h), self.router.route(h))
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


_GGUF_NAMES = GGUF_NAMES | {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    slides = keys.sliding_layers(period=6)
    if slides[-1]:
        raise keys.unsupported("attention.sliding_window_pattern", "the last layer cannot have a window")
    sliding_size = keys.size("attention.key_length_swa")
    keys.expect("attention.value_length_swa", sliding_size)
    keys.expect("rope.dimension_count_swa", sliding_size)
    kv_heads = keys.counts("attention.head_count_kv", keys.size("attention.head_count"))
    first_full, inner = slides.index(False), keys.counts("feed_forward_length")
    input_size, experts = keys.count("embedding_length_per_layer_input", 0), keys.count("expert_count", 0)
    return keys.windows(period=6) | {
        "sliding_window": keys.size("attention.sliding_window"),
        "head_dim": sliding_size,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": sliding_size if slides[layer] else keys.head_size, "num_key_value_heads": heads}
            for layer, heads in enumerate(kv_heads)
        },
        "attention_k_eq_v": not any(keys.has_tensor(f"attn_{name}.weight", first_full) for name in ("v", "qkv")),
        "rope_parameters": rope_by_layer_type(keys, keys.head_size, sliding_theta=10_000),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": input_size,
        "vocab_size_per_layer_input": keys.rows("per_layer_token_embd.weight") if input_size else 0,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
        "enable_moe_block": experts > 0,
        "num_experts": experts or None,
        "top_k_experts": keys.count("expert_used_count", 0) or None,
        "moe_intermediate_size": keys.count("expert_feed_forward_length", 0) or None,
    }


class Gemma4(Gemma2):
    model_types = ("gemma4",)
    config_class = Gemma4Config
    tokenizer_rule = AutoRule()
    has_vision_tower = True
    gguf_layout = GgufLayout("gemma4", settings=_gguf_settings, names=_GGUF_NAMES, renames={"mlp.experts.": "experts."})
    config: Gemma4Config

    def __init__(self, config: Gemma4Config) -> None:
        self._last_with_cache: dict[bool, AttentionCore] = {}  # By whether it slides.
        super().__init__(config)
        if size := config.hidden_size_per_layer_input:
            rows, layers = config.vocab_size_per_layer_input, range(config.num_hidden_layers)
            checks.require(rows >= config.vocab_size, f"vocab_size_per_layer_input {rows} is below vocab_size")
            self.embed_tokens_per_layer = ModuleList(ExtraEmbedding(rows, size) for _ in layers)
            self.per_layer_model_projection = PackedLinear(config.hidden_size, {str(layer): size for layer in layers})
            self.per_layer_projection_norm = config.make_norm(size)

    def make_layer(self, index: int) -> Module:
        config, slides = self.config, self.config.is_local(index)
        if index < config.num_hidden_layers - config.num_kv_shared_layers:
            attention = self._last_with_cache[slides] = Gemma4Attention(config, index, source=None)
        else:
            checks.require(slides in self._last_with_cache, f"num_kv_shared_layers leaves layer {index} with no cache")
            attention = Gemma4Attention(config, index, self._last_with_cache[slides])
        return Gemma4Layer(config, attention)

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        tensors.update(self._layer_tables(prefix, partial(take_tensor, tensors)))

    def from_gguf(self, tensors: GgufTensors, prefix: str) -> None:
        for name, table in self._layer_tables(prefix, tensors.take).items():
            tensors.put(name, table)
        for name, attention in self.find(Gemma4Attention).items():
            if attention.k_proj is None:  # Files may hold them all the same.
                for unused in ("k_proj", "v_proj", "k_norm"):
                    tensors.discard(f"{name}.{unused}.weight")
            elif attention.v_proj:
                weights = [linear.weight for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
                tensors.split_rows(f"{name}.qkv_proj.weight", [(weight.name, weight.shape) for weight in weights])

    def _layer_tables(self, prefix: str, take: Callable[[str, tuple[int, ...]], Weight]) -> dict[str, Weight]:
        """Return each layer's embedding. A checkpoint has them side by side, in one table."""
        size, rows = self.config.hidden_size_per_layer_input, self.config.vocab_size_per_layer_input
        if not size:
            return {}
        name, width = f"{prefix}embed_tokens_per_layer", self.config.num_hidden_layers * size
        columns = [np.s_[:, start : start + size] for start in range(0, width, size)]
        tables = take(f"{name}.weight", (rows, width)).split(columns, (rows, size))
        return {f"{name}.{layer}.weight": table for layer, table in enumerate(tables)}

    def forward(self, tokens: Value) -> Value:
        x = self.embed_tokens(tokens)
        h = self.layers(x, self.layer_inputs(tokens, x)) if self.config.hidden_size_per_layer_input else self.layers(x)
        return ops.softcap(self.lm_head(self.norm(h)), self.config.final_logit_softcapping)

    def layer_inputs(self, tokens: Value, x: Value) -> list[Value]:
        """Return each layer's own input, from its embedding of the tokens and its projection of the first embedding."""
        projections = self.per_layer_model_projection.split(x * x.width**-0.5)
        return [
            (self.per_layer_projection_norm(projected) + table(tokens) * math.sqrt(projected.width)) * math.sqrt(0.5)
            for table, projected in zip(self.embed_tokens_per_layer.modules, projections, strict=True)
        ]
