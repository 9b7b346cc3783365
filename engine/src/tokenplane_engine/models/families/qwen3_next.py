"""Qwen3-Next: Qwen3.5 MoE with one axis of positions, whose Gated DeltaNet packs its projections by key head."""

from typing import ClassVar

from tokenplane_engine.graph.parameters import RowPart
from tokenplane_engine.layers.recurrent import GatedDeltaNet
from tokenplane_engine.models import (
    AutoRule,
    Flag,
    GatedMLP,
    GgufLayout,
    GgufTensors,
    LayerCount,
    Module,
    PackedLinear,
    Size,
    Value,
)
from tokenplane_engine.models.families.qwen2_moe import GGUF_SHARED_EXPERT
from tokenplane_engine.models.families.qwen3_5 import GGUF_RENAMES, Qwen35, gguf_delta_net
from tokenplane_engine.models.families.qwen3_5_moe import Qwen35MoeConfig
from tokenplane_engine.models.gguf.packed import packed


class PackedDeltaNet(GatedDeltaNet):
    def declare_inputs(self, width: int, channels: int) -> None:
        sizes = self.sizes
        heads = sizes.value_heads // sizes.key_heads  # Of each key head.
        parts = {"q": sizes.key_size, "k": sizes.key_size, "v": heads * sizes.value_size, "z": heads * sizes.value_size}
        self.in_proj_qkvz = PackedLinear(width, parts, groups=sizes.key_heads)
        self.in_proj_ba = PackedLinear(width, {"b": heads, "a": heads}, groups=sizes.key_heads)

    def project(self, x: Value) -> tuple[Value, Value, Value, Value]:
        parts = self.in_proj_qkvz.parts
        qkv = self.in_proj_qkvz.part(x, "qkv", RowPart.joined(parts["q"], parts["k"], parts["v"]))
        b, a = self.in_proj_ba.split(x)
        return qkv, self.in_proj_qkvz.part(x, "z", parts["z"]), a, b


class Qwen3NextConfig(Qwen35MoeConfig, frozen=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 5632
    num_hidden_layers: LayerCount = 48
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: Flag = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    mrope_section: ClassVar[tuple[int, ...]] = ()
    delta_net_class = PackedDeltaNet

    def make_mlp(self, layer: int) -> Module:
        if (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()):
            return GatedMLP(self.hidden_size, self.intermediate_size, self.activation)
        return self.make_mixture(normalize=bool(self.norm_topk_prob))


_GGUF_NAMES = {
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "attn_gate": "linear_attn.in_proj_z",
}


class Qwen3Next(Qwen35):
    model_types = ("qwen3_next",)
    config_class = Qwen3NextConfig
    tokenizer_rule = AutoRule(default_class="Qwen2Tokenizer")
    has_vision_tower = False
    onnx_operators = None
    gguf_layout = GgufLayout(
        "qwen3next",
        settings=lambda keys: gguf_delta_net(keys) | {"norm_topk_prob": keys.flag("expert_weights_norm", default=True)},
        names=_GGUF_NAMES | GGUF_SHARED_EXPERT,
        renames=GGUF_RENAMES,
    )

    def from_gguf(self, tensors: GgufTensors, prefix: str) -> None:
        """An older file has `in_proj_qkvz` whole. A newer one has the gate, and the rest under attention's name."""
        for name, net in self.find(PackedDeltaNet).items():
            whole, parts = net.in_proj_qkvz.weight, net.in_proj_qkvz.parts
            if whole.name not in tensors:
                places = [RowPart.joined(parts["q"], parts["k"], parts["v"]), parts["z"]]
                names = [name.replace("linear_attn", "self_attn.qkv_proj.weight"), f"{name}.in_proj_z.weight"]
                pieces = [
                    tensors.take(piece, (place.count, whole.shape[1]))
                    for piece, place in zip(names, places, strict=True)
                ]
                tensors.put(whole.name, packed(pieces, places))
