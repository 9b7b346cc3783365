"""Granite MoE: Granite with a mixture of experts in each layer, a shared MLP, or both."""

from typing import Any, ClassVar

from tokenplane import checks
from tokenplane_engine.models import (
    Count,
    GgufKeys,
    GgufLayout,
    Linear,
    MixtureOfExperts,
    Module,
    PackedLinear,
    RMSNorm,
    RoutingRule,
    TensorNames,
    Value,
    ops,
)
from tokenplane_engine.models.families.granite import Granite, GraniteConfig, gguf_multipliers


class GraniteMoeConfig(GraniteConfig, frozen=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Count = 0


class SharedMLP(Module):
    def __init__(self, width: int, inner: int, activation: str) -> None:
        self.activation = activation
        self.input_linear = PackedLinear(width, {"gate": inner, "up": inner})
        self.output_linear = Linear(inner, width)

    def forward(self, x: Value) -> Value:
        gate, up = self.input_linear.split(x)
        return self.output_linear(ops.activation(self.activation, gate) * up)


class GraniteMoeLayer(Module):
    def __init__(
        self, config: GraniteMoeConfig, *, self_attn: Module | None = None, mamba: Module | None = None
    ) -> None:
        """It takes one of `self_attn` and `mamba`."""
        width, experts, shared = config.hidden_size, config.num_local_experts, config.shared_intermediate_size
        checks.require(experts or shared, "num_local_experts and shared_intermediate_size cannot both be 0")
        self.multiplier = config.residual_multiplier
        self.input_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.self_attn = self_attn
        self.mamba = mamba
        self.shared_mlp = SharedMLP(width, shared, config.activation) if shared else None
        self.block_sparse_moe = None
        if experts:
            checks.require(config.num_experts_per_tok, "num_experts_per_tok cannot be 0 in a model with experts")
            # The routing applies the multiplier, which saves two kernels.
            rule = RoutingRule(experts=experts, top_k=config.num_experts_per_tok, scale=self.multiplier)
            self.block_sparse_moe = MixtureOfExperts(width, config.intermediate_size, config.activation, rule)

    def forward(self, x: Value) -> Value:
        mixer = self.self_attn or self.mamba
        assert mixer is not None
        h = x + mixer(self.input_layernorm(x)) * self.multiplier
        normed = self.post_attention_layernorm(h)
        if self.shared_mlp:
            h = h + self.shared_mlp(normed) * self.multiplier
        return h + self.block_sparse_moe(normed) if self.block_sparse_moe else h


GGUF_NAMES = {
    "ffn_gate_shexp": "shared_mlp.input_linear.gate",
    "ffn_up_shexp": "shared_mlp.input_linear.up",
    "ffn_down_shexp": "shared_mlp.output_linear",
    # With no experts, a file has the shared MLP under the names of a plain one.
    "ffn_gate": "shared_mlp.input_linear.gate",
    "ffn_up": "shared_mlp.input_linear.up",
    "ffn_down": "shared_mlp.output_linear",
}
GGUF_RENAMES = {"mlp.": "block_sparse_moe."}


def gguf_mixture(keys: GgufKeys, *, rotates: bool = True) -> dict[str, Any]:
    experts = keys.count("expert_count", 0)
    shared = keys.count("expert_shared_feed_forward_length", 0 if experts else keys.size("feed_forward_length"))
    return gguf_multipliers(keys, rotates=rotates) | {
        "num_local_experts": experts,
        "num_experts_per_tok": keys.count("expert_used_count", 0),
        "shared_intermediate_size": shared,
    }


class GraniteMoe(Granite):
    model_types: ClassVar[tuple[str, ...]] = ("granitemoe", "granitemoeshared")
    config_class = GraniteMoeConfig
    tensor_names = TensorNames(
        renames={
            "moe.input_linear.weight": "moe.experts.gate_up_proj",
            "moe.output_linear.weight": "moe.experts.down_proj",
            "moe.router.layer.": "moe.gate.",
            "moe.router.": "moe.gate.",
        }
    )
    gguf_layout = GgufLayout(
        "granitemoe", settings=gguf_mixture, names=GGUF_NAMES, renames=GGUF_RENAMES, interleaved=True
    )
    config: GraniteMoeConfig

    def make_layer(self, index: int) -> Module:
        return GraniteMoeLayer(self.config, self_attn=self.config.make_attention(self.config.rope))
