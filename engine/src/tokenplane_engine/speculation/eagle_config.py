"""Reads an EAGLE-3 drafter's `config.json`, in the layouts of EAGLE, SpecForge, ModelOpt and speculators."""

from collections.abc import Mapping
from typing import Annotated, Any

import attrs
import msgspec

from tokenplane import UnsupportedError, checks
from tokenplane_engine.engine_format import is_format_1
from tokenplane_engine.models.config import SLIDING_ATTENTION, TransformerConfig
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.registry import find_family, refuse_unsupported
from tokenplane_engine.models.validation import Count, Flag, Section, Size, validate

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Keys that describe other architectures, each with its value in ours.
_FIXED: dict[str, Any] = {
    "speculators_model_type": "eagle3", "use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True, "use_mtp_layernorm": False, "parallel_draft_step": 1,
}  # fmt: skip


class _Layout(msgspec.Struct):
    transformer_layer_config: Section = None
    eagle_config: Section = None
    eagle_aux_hidden_state_layer_ids: list[Count] | None = None


class EagleOptions(msgspec.Struct, frozen=True):
    vocab_size: Size | None = None
    hidden_size: Size | None = None
    target_hidden_size: Count | None = None
    draft_vocab_size: Size | None = None
    logit_scale: Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)] | None = None
    norm_before_fc: Flag = False
    """Whether the features pass through one norm once they are joined."""
    fc_norm: Flag = False
    """Whether each feature passes through a norm of its own."""
    norm_before_residual: Flag = False
    """Whether the layer's residual is its feature after the norm, and not before."""
    norm_output: Flag = False
    """Whether the next level's feature is the layer's output after the final norm, and not before."""


class EagleLayerConfig(TransformerConfig, frozen=True):
    """The drafter's decoder layer. It is of one design, whatever `model_type` it names."""

    model_type: Any = None
    mlp_bias: Flag = False
    use_sliding_window: Flag = False

    @property
    def layer_window(self) -> int | None:
        if self.layer_types:
            slides = self.layer_types[0] in SLIDING_ATTENTION
        else:
            slides = bool(self.use_sliding_window) or _slides_unasked(self.model_type)
        if not slides or self.sliding_window is None:
            return None
        checks.require(self.sliding_window > 0, f"sliding_window must be a positive integer, not {self.sliding_window}")
        return self.sliding_window


@attrs.frozen(kw_only=True)
class EagleConfig:
    layer: EagleLayerConfig
    options: EagleOptions
    qk_norm: bool
    vocab_size: int
    """Of the drafter's LM head."""
    taps: tuple[int, ...]
    """The target's layers whose inputs are the features. The number of layers stands for the last one's output."""


def parse_eagle_config(raw: Mapping[str, Any], target: ModelDescription, *, qk_norm: bool) -> EagleConfig:
    """Check `raw` against the `target`. Only the tensors say whether the layer norms its queries and keys."""
    is_old = is_format_1(raw)
    layout = validate(raw, _Layout, skip_invalid=is_old)
    layer_keys = layout.transformer_layer_config or raw
    option_keys = {**layer_keys, **raw, **(layout.eagle_config or {})}
    for key, value in _FIXED.items():
        if option_keys.get(key) not in (None, value):
            raise UnsupportedError(f"{key} {option_keys[key]!r:.40} is not supported: use a plain EAGLE-3 drafter")
    options = validate(option_keys, EagleOptions, skip_invalid=is_old)
    _check_target(options, target)
    if options.norm_before_fc and options.fc_norm:
        raise UnsupportedError("norm_before_fc and fc_norm cannot both be set")

    refuse_unsupported(layer_keys)
    defaults = {"vocab_size": target.vocab_size, "head_dim": 128 if qk_norm else None}
    return EagleConfig(
        layer=validate({**defaults, **layer_keys, "num_hidden_layers": 1}, EagleLayerConfig, skip_invalid=is_old),
        options=options,
        qk_norm=qk_norm,
        vocab_size=options.draft_vocab_size or target.vocab_size,
        taps=_taps(layout, target.layers),
    )


def _check_target(options: EagleOptions, target: ModelDescription) -> None:
    width_key = "target_hidden_size" if options.target_hidden_size else "hidden_size"
    for key, actual in (("vocab_size", target.vocab_size), (width_key, target.hidden_size)):
        stated = getattr(options, key) or actual
        checks.require(stated == actual, f"it is for a model whose {key} is {stated}, but this model's is {actual}")


def _slides_unasked(model_type: object) -> bool:
    """Whether a family has sliding windows by default, with no key that switches them on."""
    family = find_family(model_type)
    defaults = msgspec.structs.asdict(family.config_class()) if family else {}
    return defaults.get("sliding_window") is not None and "use_sliding_window" not in defaults


def _taps(layout: _Layout, layers: int) -> tuple[int, ...]:
    # At the top, as vLLM and speculators have it, an id names a layer's input.
    # Inside eagle_config, as SGLang, SpecForge and ModelOpt have it, an id names a layer's output.
    ids, offset = layout.eagle_aux_hidden_state_layer_ids, 0
    if not ids:
        ids, offset = validate(layout.eagle_config or {}, _Layout).eagle_aux_hidden_state_layer_ids, 1
    if not ids:
        checks.require(
            layers >= 7, f"without {_LAYER_IDS} it reads three of the model's layers, and needs 7 or more, not {layers}"
        )
        return 2, layers // 2, layers - 3
    checks.require(
        max(ids) <= layers - offset,
        f"{_LAYER_IDS} must list layers of the model, from 0 to {layers - offset}, not {ids!r:.60}",
    )
    return tuple(layer + offset for layer in ids)
