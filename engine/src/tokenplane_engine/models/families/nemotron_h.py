"""Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP and a mixture of experts."""

from typing import Any, ClassVar

from msgspec import UNSET, UnsetType

from tokenplane import UnsupportedError, checks
from tokenplane_engine.layers.recurrent import Mamba2, MambaSizes
from tokenplane_engine.models import (
    MLP,
    Attention,
    CausalLM,
    Count,
    DecoderLayers,
    Epsilon,
    Experts,
    Factor,
    Flag,
    GgufKeys,
    GgufLayout,
    InputEmbedding,
    Linear,
    Module,
    Positions,
    RMSNorm,
    Router,
    RoutingRule,
    Size,
    TensorNames,
    Value,
)
from tokenplane_engine.models.config import (
    FULL_ATTENTION,
    RECURRENT,
    AttentionConfig,
    activation_named,
    read_step_limits,
    require_attention,
    require_silu,
)
from tokenplane_engine.models.gguf.settings import SIGMOID, recurrent_head_size
from tokenplane_engine.models.validation import MAX_LAYERS

_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def _either(older: Any, newer: Any) -> Any:
    return newer if older is UNSET else older


class NemotronHConfig(AttentionConfig, frozen=True):
    vocab_size: Size = 131072
    intermediate_size: Size = 21504
    max_position_embeddings: Positions = 4096
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    sliding_window: Any = None
    layer_norm_epsilon: Epsilon = 1e-5
    mlp_hidden_act: str = "relu2"
    mlp_bias: Flag = False

    layer_types: list[str] | None = None
    layers_block_type: list[str] | None = None
    hybrid_override_pattern: str | None = None

    mamba_hidden_act: str = "silu"
    mamba_num_heads: Size | None = None
    mamba_head_dim: Size | None = None
    ssm_state_size: Size | None = None
    use_bias: Flag = False
    # Each of these has an older name, which wins.
    n_groups: Size | None = None
    mamba_n_groups: Size | UnsetType | None = UNSET
    conv_kernel: Size | None = None
    mamba_d_conv: Size | UnsetType | None = UNSET
    use_conv_bias: Flag = True
    mamba_conv_bias: Flag | UnsetType = UNSET
    time_step_limit: Any = None
    mamba_dt_limit: Any = UNSET

    n_routed_experts: Count | None = 8
    num_experts_per_tok: Count | None = 2
    n_group: Count | None = 1
    topk_group: Count | None = 1
    norm_topk_prob: Flag = True
    routed_scaling_factor: Factor = 1.0
    moe_intermediate_size: Count | None = 7688
    moe_shared_expert_intermediate_size: Count | None = 7688
    moe_latent_size: Size | None = None

    other_names: ClassVar = {"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"}

    def layer_kinds(self) -> list[str]:
        pattern = [_PATTERN.get(letter, letter) for letter in self.hybrid_override_pattern or ""]
        kinds = self.layer_types or self.layers_block_type or pattern
        checks.require(
            0 < len(kinds) <= MAX_LAYERS,
            f"layers_block_type or hybrid_override_pattern must list the layers, {MAX_LAYERS} at most",
        )
        for kind in kinds:
            if kind not in (*FULL_ATTENTION, *RECURRENT, "mlp", "moe"):
                raise UnsupportedError(f"layers_block_type holds {kind!r:.40}, which is not supported")
        require_attention("layers_block_type", kinds)
        return kinds

    @property
    def mamba(self) -> MambaSizes:
        sizes = MambaSizes(
            heads=self.mamba_num_heads or 128,
            head_size=self.mamba_head_dim or 64,
            state_size=self.ssm_state_size or 128,
            groups=_either(self.mamba_n_groups, self.n_groups) or 8,
            conv_taps=_either(self.mamba_d_conv, self.conv_kernel) or 4,
        )
        checks.require(
            sizes.heads % sizes.groups == 0, f"n_groups {sizes.groups} must divide mamba_num_heads {sizes.heads}"
        )
        return sizes

    @property
    def conv_bias(self) -> bool:
        return bool(_either(self.mamba_conv_bias, self.use_conv_bias))

    @property
    def step_limits(self) -> tuple[float, float | None]:
        return read_step_limits(_either(self.mamba_dt_limit, self.time_step_limit))

    @property
    def activation(self) -> str:
        return activation_named("mlp_hidden_act", self.mlp_hidden_act)


class NemotronHMixture(Module):
    """Experts with no gate, which may work in a narrower space than the shared one."""

    def __init__(self, config: NemotronHConfig) -> None:
        def size(key: str) -> int:  # A dense model may leave these empty.
            checks.require(getattr(config, key), f"{key} must be above 0 in a model with experts")
            return int(getattr(config, key))

        rule = RoutingRule(
            experts=size("n_routed_experts"),
            top_k=size("num_experts_per_tok"),
            scoring="sigmoid",
            normalize=bool(config.norm_topk_prob),
            groups=size("n_group"),
            top_groups=size("topk_group"),
            scale=config.routed_scaling_factor,
        )
        width, latent, bias = config.hidden_size, config.moe_latent_size, bool(config.mlp_bias)
        self.gate = Router(width, rule)
        self.experts = Experts(
            latent or width, size("moe_intermediate_size"), rule.experts, config.activation, gated=False
        )
        self.shared_experts = MLP(width, size("moe_shared_expert_intermediate_size"), config.activation, bias=bias)
        self.fc1_latent_proj = Linear(width, latent, bias=bias) if latent else None
        self.fc2_latent_proj = Linear(latent, width, bias=bias) if latent else None

    def forward(self, x: Value) -> Value:
        routes = self.gate.route(x)
        if self.fc1_latent_proj and self.fc2_latent_proj:
            return self.fc2_latent_proj(self.experts(self.fc1_latent_proj(x), routes)) + self.shared_experts(x)
        return self.experts(x, routes) + self.shared_experts(x)


class NemotronHLayer(Module):
    def __init__(self, config: NemotronHConfig, kind: str) -> None:
        width, eps = config.hidden_size, config.layer_norm_epsilon
        self.norm = RMSNorm(width, eps)
        self.mixer: Module
        if kind in FULL_ATTENTION:
            self.mixer = Attention(width, config.heads, rope=None)
        elif kind in RECURRENT:
            bias, limits = bool(config.use_bias), config.step_limits
            self.mixer = Mamba2(width, config.mamba, eps, bias=bias, conv_bias=config.conv_bias, step_limits=limits)
        elif kind == "moe":
            self.mixer = NemotronHMixture(config)
        else:
            self.mixer = MLP(width, config.intermediate_size, config.activation, bias=bool(config.mlp_bias))

    def forward(self, x: Value) -> Value:
        return x + self.mixer(self.norm(x))


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    keys.ignore("rope.dimension_count", "rope.freq_base", "expert_shared_count")  # It has no positions.
    keys.expect("expert_gating_func", SIGMOID)
    experts = keys.count("expert_count", 0)
    feed_forward = "moe" if experts else "mlp"
    mixers = {True: "attention", False: "mamba"}  # By whether a layer has KV heads.
    sizes = zip(keys.counts("feed_forward_length"), keys.counts("attention.head_count_kv"), strict=True)
    return {
        "layer_types": [feed_forward if inner else mixers[heads > 0] for inner, heads in sizes],
        "mamba_num_heads": keys.size("ssm.time_step_rank"),
        "mamba_head_dim": recurrent_head_size(keys),
        "ssm_state_size": keys.size("ssm.state_size"),
        "n_groups": keys.size("ssm.group_count"),
        "conv_kernel": keys.size("ssm.conv_kernel"),
        "use_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
        "use_bias": keys.has_tensor("ssm_in.bias"),
        "n_routed_experts": experts,
        "num_experts_per_tok": keys.count("expert_used_count", 0),
        "moe_intermediate_size": keys.count("expert_feed_forward_length", 0),
        "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length", 0),
        "moe_latent_size": keys.count("moe_latent_size", 0) or None,
    }


class NemotronH(CausalLM):
    model_types = ("nemotron_h",)
    config_class = NemotronHConfig
    tensor_names = TensorNames(prefix="backbone.", modules={"embed_tokens": "embeddings", "norm": "norm_f"})
    gguf_layout = GgufLayout(
        "nemotron_h",
        "nemotron_h_moe",
        settings=_gguf_settings,
        names={
            "attn_norm": "norm",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
        },
        renames={"self_attn.": "mixer.", "mamba.": "mixer.", "mlp.": "mixer."},
        interleaved=True,
    )

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        kinds = config.layer_kinds()
        if config.sliding_window is not None:
            raise UnsupportedError("sliding_window is not supported for nemotron_h")
        require_silu("mamba_hidden_act", config.mamba_hidden_act)
        self.embed_tokens = InputEmbedding(config.vocab_size, config.hidden_size)
        self.layers = DecoderLayers(NemotronHLayer(config, kind) for kind in kinds)
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.lm_head = Linear(config.hidden_size, config.logits_size)

    def forward(self, tokens: Value) -> Value:
        h = self.layers(self.embed_tokens(tokens))
        return self.lm_head(self.norm(h))
