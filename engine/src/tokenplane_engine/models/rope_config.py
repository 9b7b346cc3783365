"""Reads a configuration's rotary settings: `rope_parameters`, or the older `rope_theta` with `rope_scaling`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import attrs
import msgspec

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.layers.rope import (
    BandScaling,
    LinearScaling,
    LongScaling,
    PairScaling,
    ProportionalScaling,
    Rope,
    YarnScaling,
)
from tokenplane_engine.models.validation import Count, Factor, Positions, validate

_ORIGINAL = "original_max_position_embeddings"
_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "per_pair", "proportional", "yarn")


class _Base(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e300)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] | None


class _Axes(msgspec.Struct):
    mrope_section: tuple[Count, Count, Count]
    mrope_interleaved: Any = True


class _Dynamic(msgspec.Struct):
    factor: Factor


class _Linear(msgspec.Struct):
    factor: Factor
    original_max_position_embeddings: Factor | None


class _Bands(msgspec.Struct):
    factor: Factor
    low_freq_factor: Factor
    high_freq_factor: Factor
    original_max_position_embeddings: Factor


class _Yarn(msgspec.Struct):
    original_max_position_embeddings: Factor
    factor: Factor | None = None
    attention_factor: Factor | None = None
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    mscale: Factor | None = None
    mscale_all_dim: Factor | None = None
    truncate: Any = True


class _Long(msgspec.Struct):
    short_factor: tuple[Factor, ...]
    long_factor: tuple[Factor, ...]
    original_max_position_embeddings: Positions
    factor: Factor | None = None
    attention_factor: Factor | None = None
    short_mscale: None = None
    long_mscale: None = None


class _PerPair(msgspec.Struct):
    factors: tuple[Annotated[float, msgspec.Meta(ge=1e-12, le=1e300)], ...]
    """A huge one stops its pair."""


class _Proportional(msgspec.Struct):
    factor: Factor = 1


def read_rope(raw: Mapping[str, Any], head_size: int, *, partial: bool = False, sections: tuple[int, ...] = ()) -> Rope:
    """Return the rotation that a configuration describes.

    `partial` allows it to cover only part of each head. `sections` is the default `mrope_section`, if there is one.
    """
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = raw.get(key) or {}
    checks.require(isinstance(given, dict), f"{key} must be an object, not {given!r:.40}")
    if any(isinstance(value, dict) for value in given.values()):
        raise UnsupportedError(f"{key} for each type of layer is not supported")

    outer = {"rope_theta": raw.get("rope_theta", 10_000), "partial_rotary_factor": raw.get("partial_rotary_factor")}
    base = validate(outer | given, _Base)
    fraction = base.partial_rotary_factor or 1
    if _kind(given) == "proportional":
        factor = validate(given, _Proportional).factor
        proportional = ProportionalScaling(factor=factor, original_length=1, fraction=fraction)
        return attrs.evolve(read_rope({"rope_theta": base.rope_theta}, head_size), scaling=proportional)
    if fraction != 1 and not partial:
        raise UnsupportedError("partial_rotary_factor is not supported for this model_type")
    size = int(head_size * fraction)
    if size % 2 or not size:
        raise InvalidInputError(f"the rotated part of head_dim {head_size} must be even and above 0, not {size}")

    positions = raw.get("max_position_embeddings", 1)
    settings = {_ORIGINAL: positions, **given}
    if raw.get(_ORIGINAL, msgspec.UNSET) is not msgspec.UNSET:
        settings[_ORIGINAL] = raw[_ORIGINAL]
    try:
        scaling = _read_scaling(settings, positions, size // 2)
    except InvalidInputError as error:
        raise InvalidInputError(f"{key}: {error}") from None
    return Rope(
        head_size=head_size,
        size=size,
        theta=base.rope_theta,
        scaling=scaling,
        sections=_read_sections(given, sections) if sections else (),
    )


def _kind(settings: Mapping[str, Any]) -> str:
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in _TYPES:
        raise UnsupportedError(f"rope_type {kind!r:.40} is not supported: use one of {', '.join(_TYPES)}")
    return str(kind)


def _read_scaling(settings: dict[str, Any], positions: int, pairs: int) -> LinearScaling | None:
    kind = _kind(settings)
    if kind == "dynamic":  # It only acts past max_position_embeddings, where no request may go.
        validate(settings, _Dynamic)
    if kind == "linear":
        linear = validate(settings, _Linear)
        return LinearScaling(factor=linear.factor, original_length=linear.original_max_position_embeddings or positions)
    if kind == "llama3":
        bands = validate(settings, _Bands)
        return BandScaling(
            factor=bands.factor,
            original_length=bands.original_max_position_embeddings,
            low_turns=bands.low_freq_factor,
            high_turns=bands.high_freq_factor,
        )
    if kind == "per_pair":
        factors = validate(settings, _PerPair).factors
        checks.require(len(factors) == pairs, f"factors must have {pairs} numbers")
        return PairScaling(factor=1, original_length=positions, factors=factors)
    if kind == "longrope":
        return _read_long(settings, positions, pairs)
    return _read_yarn(settings, positions) if kind == "yarn" else None


def _read_long(settings: dict[str, Any], positions: int, pairs: int) -> LongScaling:
    long = validate(settings, _Long)
    checks.require(
        len(long.short_factor) == len(long.long_factor) == pairs,
        f"short_factor and long_factor must have {pairs} numbers",
    )
    original = long.original_max_position_embeddings
    factor = long.factor or positions / original
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return LongScaling(
        factor=factor,
        original_length=original,
        factors=long.short_factor,
        long_factors=long.long_factor,
        attention_factor=long.attention_factor or gain,
    )


def _read_yarn(settings: dict[str, Any], positions: int) -> YarnScaling:
    unset_if_zero = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    yarn = validate({key: value for key, value in settings.items() if value or key not in unset_if_zero}, _Yarn)
    factor = yarn.factor or positions / yarn.original_max_position_embeddings
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if yarn.mscale and yarn.mscale_all_dim:
        gain = (1 + growth * yarn.mscale) / (1 + growth * yarn.mscale_all_dim)
    return YarnScaling(
        factor=factor,
        original_length=yarn.original_max_position_embeddings,
        beta_fast=yarn.beta_fast,
        beta_slow=yarn.beta_slow,
        truncate=bool(yarn.truncate),
        attention_factor=yarn.attention_factor or gain,
    )


def _read_sections(given: dict[str, Any], default: tuple[int, ...]) -> tuple[int, ...]:
    axes = validate({"mrope_section": list(default), **given}, _Axes)
    if axes.mrope_interleaved is False:
        raise UnsupportedError("mrope_interleaved false is not supported")
    return axes.mrope_section
