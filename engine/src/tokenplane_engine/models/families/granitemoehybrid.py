"""Granite 4: Granite MoE in which most layers have Mamba-2 in the place of attention."""

from typing import Any, ClassVar, Literal

from tokenplane import UnsupportedError, checks
from tokenplane_engine.layers.recurrent import Mamba2, MambaSizes
from tokenplane_engine.models import Count, Flag, GgufKeys, GgufLayout, Module, Size
from tokenplane_engine.models.config import FULL_ATTENTION, RECURRENT, read_step_limits, require_attention, require_silu
from tokenplane_engine.models.families.granitemoe import (
    GGUF_NAMES,
    GGUF_RENAMES,
    GraniteMoe,
    GraniteMoeConfig,
    GraniteMoeLayer,
    gguf_mixture,
)
from tokenplane_engine.models.gguf.settings import recurrent_head_size


class GraniteHybridConfig(GraniteMoeConfig, frozen=True):
    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_d_conv: Size = 4
    mamba_expand: Size = 2
    mamba_conv_bias: Flag = True
    mamba_proj_bias: Flag = False
    time_step_limit: Any = None

    other_names: ClassVar = {"layers_block_type": "layer_types"}

    def check_windows(self) -> None:
        if self.sliding_window is not None:
            raise UnsupportedError("sliding_window is not supported for granitemoehybrid")

    def make_mamba(self) -> Mamba2:
        require_silu("hidden_act", self.hidden_act)
        heads, groups = self.mamba_n_heads, self.mamba_n_groups
        head_size, left_over = divmod(self.mamba_expand * self.hidden_size, heads)
        checks.require(
            not left_over and self.mamba_d_head in ("auto", head_size),
            "mamba_n_heads times mamba_d_head must be mamba_expand times hidden_size",
        )
        checks.require(heads % groups == 0, f"mamba_n_groups {groups} must divide mamba_n_heads {heads}")
        return Mamba2(
            self.hidden_size,
            MambaSizes(heads, head_size, self.mamba_d_state, groups, self.mamba_d_conv),
            self.rms_norm_eps,
            bias=bool(self.mamba_proj_bias),
            conv_bias=bool(self.mamba_conv_bias),
            step_limits=read_step_limits(self.time_step_limit),
        )


def _gguf_settings(keys: GgufKeys) -> dict[str, Any]:
    rotates = keys.flag("rope.scaling.finetuned", default=True)
    return gguf_mixture(keys, rotates=rotates) | {
        "layer_types": ["attention" if heads else "mamba" for heads in keys.counts("attention.head_count_kv")],
        "position_embedding_type": "rope" if rotates else "nope",
        "mamba_n_heads": keys.size("ssm.time_step_rank"),
        "mamba_d_head": recurrent_head_size(keys),
        "mamba_expand": keys.size("ssm.inner_size") // keys.size("embedding_length"),
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has_tensor("ssm_in.bias"),
    }


class GraniteHybrid(GraniteMoe):
    model_types = ("granitemoehybrid",)
    config_class = GraniteHybridConfig
    gguf_layout = GgufLayout(
        "granitehybrid",
        "granitemoe",
        "granite",  # The converter gives these two names to a model with no Mamba layer.
        when=lambda keys: "ssm.inner_size" in keys,
        settings=_gguf_settings,
        names=GGUF_NAMES,
        renames=GGUF_RENAMES,
        interleaved=True,
    )
    config: GraniteHybridConfig

    def __init__(self, config: GraniteHybridConfig) -> None:
        require_attention("layer_types", config.layer_types or ())
        super().__init__(config)

    def make_layer(self, index: int) -> Module:
        config = self.config
        if config.layer_type(index, FULL_ATTENTION + RECURRENT) in RECURRENT:
            return GraniteMoeLayer(config, mamba=config.make_mamba())
        rope = config.rope if config.position_embedding_type == "rope" else None
        return GraniteMoeLayer(config, self_attn=config.make_attention(rope))
