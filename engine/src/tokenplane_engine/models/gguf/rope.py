"""Turns a GGUF file's rotary keys, and its tensors of frequency factors, into `rope_parameters`."""

import math
from typing import Any

from tokenplane import checks
from tokenplane_engine.models.gguf.keys import GgufKeys

FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"

_KINDS = ("linear", "none", "yarn", "longrope")


def rope_parameters(keys: GgufKeys, head_size: int, *, partial: bool = False) -> dict[str, Any]:
    """Return the rotation of a file's layers, or of those without a window. `partial` allows part of each head."""
    if not partial:
        keys.expect("rope.dimension_count", head_size)
    rotated = keys.size("rope.dimension_count", head_size)
    checks.require(rotated <= head_size, f"rope.dimension_count {rotated} is above the heads' size, {head_size}")
    fraction = rotated / head_size
    if int(head_size * fraction) < rotated:  # `read_rope` rounds down.
        fraction = math.nextafter(fraction, 1)
    theta = keys.number("rope.freq_base", 10_000)
    return {"rope_theta": theta, "partial_rotary_factor": fraction} | _scaling(keys, rotated // 2)


def rope_by_layer_type(keys: GgufKeys, head_size: int, *, sliding_theta: float) -> dict[str, Any]:
    """Return both rotations of a family whose layers with a window have their own base, and no scaling."""
    return {
        "full_attention": rope_parameters(keys, head_size),
        "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", sliding_theta)},
    }


def original_context(keys: GgufKeys) -> int:
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def position_axes(keys: GgufKeys) -> list[int]:
    """Return `mrope_section`. A file has room for a fourth axis."""

    def is_valid(value: object) -> bool:
        if not isinstance(value, list):
            return False
        return len(value) >= 3 and all(type(pairs) is int for pairs in value) and not any(value[3:])

    keys.expect("rope.section_order", "tyxz")
    return list(keys.value("rope.dimension_sections", None, is_valid, "three integers and a 0")[:3])


def _scaling(keys: GgufKeys, pairs: int) -> dict[str, Any]:
    kind = keys.value("rope.scaling.type", "linear", lambda value: value in _KINDS, f"one of {', '.join(_KINDS)}")
    oldest_factor = keys.number("rope.scale_linear", 0)
    factor = keys.number("rope.scaling.factor", oldest_factor) or 1
    if kind == "none":
        factor = 1
    gain = keys.number("rope.scaling.attn_factor", 1)
    original = {"original_max_position_embeddings": original_context(keys)}

    is_long = kind == "longrope" or keys.has_tensor(SHORT_FACTORS) or keys.has_tensor(LONG_FACTORS)
    if (kind == "yarn") + is_long + keys.has_tensor(FACTORS) > 1:
        raise keys.unsupported("rope.scaling.type", "a file may have only one of yarn, longrope and rope_freqs")
    if kind == "yarn":
        return {"rope_type": "yarn", "factor": factor} | original | _yarn(keys, factor, gain)
    if is_long:
        short = [factor * own for own in keys.factors(SHORT_FACTORS, pairs)]
        long = [factor * own for own in keys.factors(LONG_FACTORS, pairs)]
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": gain,
        } | original
    keys.expect("rope.scaling.attn_factor", 1)
    if keys.has_tensor(FACTORS):  # All that is left of Llama 3's scaling, and of Gemma 4's.
        return {"rope_type": "per_pair", "factors": [factor * own for own in keys.factors(FACTORS, pairs)]}
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor} | original


def _yarn(keys: GgufKeys, factor: float, gain: float) -> dict[str, Any]:
    keys.expect("rope.scaling.yarn_ext_factor", 1, -1)  # -1 is "not set".
    settings: dict[str, Any] = {
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
    }
    if "rope.scaling.yarn_truncate" in keys:
        settings["truncate"] = keys.flag("rope.scaling.yarn_truncate", default=True)
    # The converter fills this key from transformers' `attention_factor`, which is never below 1 in practice, or else
    # from an `attn_factor` below 1, which neither transformers nor llama.cpp applies.
    stated = keys.number("rope.scaling.yarn_attn_factor", 0)
    if stated >= 1:
        settings["attention_factor"] = stated * gain
    elif gain != 1:
        keys.expect("rope.scaling.yarn_log_multiplier", 0)
        settings["attention_factor"] = (1 + 0.1 * math.log(max(factor, 1))) * gain
    return settings
