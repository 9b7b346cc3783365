"""The part of `config.json` that describes a hybrid's layers: which of them are recurrent, and their sizes."""

import math
from typing import Any

import attrs

from tokenplane import UnsupportedError, checks
from tokenplane_engine.models import keys

ATTENTION, RECURRENT, MLP = "attention", "recurrent", "mlp"

_KINDS = {"full_attention": ATTENTION, "attention": ATTENTION, "linear_attention": RECURRENT, "mamba": RECURRENT}
_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}  # fmt: skip


@attrs.frozen(kw_only=True)
class RecurrentConfig:
    """One sequence's state in one layer is [heads, head_size, state_size], and [conv_size, conv_taps]."""

    heads: int
    head_size: int
    state_size: int
    groups: int
    """Gated DeltaNet's key heads, or the groups of Mamba-2's B and C."""
    output_size: int
    conv_size: int
    conv_taps: int
    conv_bias: bool = False
    bias: bool = False
    step_limits: tuple[float, float | None] = (0.0, None)

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the conv state and of the recurrent state."""
        return (self.conv_size, self.conv_taps), (self.heads, self.head_size, self.state_size)


def read_gated_delta(raw: keys.Raw) -> tuple[tuple[str, ...], RecurrentConfig]:
    layers, names = keys.layer_count(raw), raw.get("layer_types")
    if names is None:
        interval = keys.size(raw, "full_attention_interval", 4)
        names = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]
    checks.require(isinstance(names, list) and len(names) == layers, f"layer_types must list {layers} layers")
    _require_silu(raw, "hidden_act")
    heads, key_heads = keys.size(raw, "linear_num_value_heads", 32), keys.size(raw, "linear_num_key_heads", 16)
    key_size, value_size = keys.size(raw, "linear_key_head_dim", 128), keys.size(raw, "linear_value_head_dim", 128)
    checks.require(heads % key_heads == 0, f"linear_num_key_heads {key_heads} must divide the {heads} value heads")
    return _kinds("layer_types", names, _KINDS), RecurrentConfig(
        heads=heads,
        head_size=key_size,
        state_size=value_size,
        groups=key_heads,
        output_size=heads * value_size,
        conv_size=2 * key_heads * key_size + heads * value_size,
        conv_taps=keys.size(raw, "linear_conv_kernel_dim", 4),
    )


def read_mamba(raw: keys.Raw) -> tuple[tuple[str, ...], RecurrentConfig]:
    raw = {"use_conv_bias": True, "mamba_hidden_act": "silu"} | raw
    raw |= {key: raw[older] for older, key in _OLDER_KEYS.items() if older in raw}
    names: Any = raw.get("layer_types") or raw.get("layers_block_type")
    if names is None and isinstance(pattern := raw.get("hybrid_override_pattern"), str):
        names = [_PATTERN.get(letter, letter) for letter in pattern]
    checks.require(
        isinstance(names, list) and len(names) <= keys.MAX_LAYERS,
        f"layers_block_type or hybrid_override_pattern must list the layers, {keys.MAX_LAYERS} at most",
    )
    if "moe" in names:
        raise UnsupportedError("this nemotron_h is a mixture of experts, which is not supported: use a dense model")
    if raw.get("sliding_window") is not None:
        raise UnsupportedError("sliding_window is not supported for nemotron_h")
    _require_silu(raw, "mamba_hidden_act")
    heads, head_size = keys.size(raw, "mamba_num_heads", 128), keys.size(raw, "mamba_head_dim", 64)
    groups, state_size = keys.size(raw, "n_groups", 8), keys.size(raw, "ssm_state_size", 128)
    checks.require(heads % groups == 0, f"n_groups {groups} must divide mamba_num_heads {heads}")
    return _kinds("layers_block_type", names, _KINDS | {"mlp": MLP}), RecurrentConfig(
        heads=heads,
        head_size=head_size,
        state_size=state_size,
        groups=groups,
        output_size=heads * head_size,
        conv_size=heads * head_size + 2 * groups * state_size,
        conv_taps=keys.size(raw, "conv_kernel", 4),
        conv_bias=keys.flag(raw, "use_conv_bias"),
        bias=keys.flag(raw, "use_bias"),
        step_limits=_step_limits(raw.get("time_step_limit") or [0.0, math.inf]),
    )


def _kinds(key: str, names: list[Any], known: dict[str, str]) -> tuple[str, ...]:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise UnsupportedError(f"{key} holds {name!r:.40}, which is not supported")
    kinds = tuple(known[name] for name in names)
    if ATTENTION not in kinds:
        raise UnsupportedError(f"{key} holds no attention layer, which is not supported")
    return kinds


def _require_silu(raw: keys.Raw, key: str) -> None:
    if keys.activation(raw, key) != "silu":
        raise UnsupportedError(f"{key} {raw[key]!r} is not supported in a recurrent layer: use silu")


def _step_limits(given: Any) -> tuple[float, float | None]:
    low, high = given if isinstance(given, list) and len(given) == 2 else (None, None)
    unbounded = high in (math.inf, {"__float__": "Infinity"})  # The second is how transformers writes it.
    checks.require(
        checks.is_number(low) and low >= 0 and (unbounded or (checks.is_number(high) and high >= low)),
        f"time_step_limit must be two rising numbers of 0 or more, not {given!r:.60}",
    )
    return float(low or 0), None if unbounded else high
