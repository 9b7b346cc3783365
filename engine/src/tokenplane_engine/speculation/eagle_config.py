"""Reads an EAGLE-3 drafter's `config.json`, in the layouts of EAGLE, SpecForge, ModelOpt and speculators."""

from typing import Any

import attrs

from tokenplane import UnsupportedError, checks
from tokenplane_engine.models import keys
from tokenplane_engine.models.config import ModelConfig, parse_config

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Keys that describe other architectures, each with its value in ours.
_FIXED: dict[str, Any] = {
    "speculators_model_type": "eagle3", "use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True, "use_mtp_layernorm": False, "parallel_draft_step": 1,
}  # fmt: skip


@attrs.frozen(kw_only=True)
class EagleConfig:
    layer: ModelConfig
    """The drafter's decoder layer."""
    vocab_size: int
    """Of the drafter's LM head."""
    taps: tuple[int, ...]
    """The target's layers whose inputs are the features. The number of layers stands for the last one's output."""
    norm_before_fc: bool
    """The features pass through one norm once they are joined."""
    fc_norm: bool
    """Each feature passes through a norm of its own."""
    norm_before_residual: bool
    """The layer's residual is its feature after the norm, not before."""
    norm_output: bool
    """The next level's feature is the layer's output after the final norm, not before."""
    logit_scale: float


def parse_eagle_config(raw: keys.Raw, target: ModelConfig, *, qk_norm: bool) -> EagleConfig:
    """Check `raw` against the `target`. Only the tensors say whether a layer norms its queries and keys."""
    layer = keys.section(raw, "transformer_layer_config") or raw
    options = layer | raw | keys.section(raw, "eagle_config")
    for key, value in _FIXED.items():
        if options.get(key) not in (None, value):
            raise UnsupportedError(f"{key} {options[key]!r:.40} is not supported: use a plain EAGLE-3 drafter")
    _check_target(options, target)
    logit_scale = 1.0 if options.get("logit_scale") is None else options["logit_scale"]
    checks.require(
        checks.is_number(logit_scale) and 1e-6 <= logit_scale <= 1e6,
        f"logit_scale must be a number from 1e-6 to 1e6, not {logit_scale!r:.40}",
    )
    config = EagleConfig(
        layer=_parse_layer(layer, target, qk_norm),
        vocab_size=keys.size(options, "draft_vocab_size", target.vocab_size),
        taps=_taps(raw, target.layers),
        norm_before_fc=keys.flag(options, "norm_before_fc"),
        fc_norm=keys.flag(options, "fc_norm"),
        norm_before_residual=keys.flag(options, "norm_before_residual"),
        norm_output=keys.flag(options, "norm_output"),
        logit_scale=logit_scale,
    )
    if config.norm_before_fc and config.fc_norm:
        raise UnsupportedError("norm_before_fc and fc_norm cannot both be set")
    return config


def _check_target(options: keys.Raw, target: ModelConfig) -> None:
    width_key = "target_hidden_size" if options.get("target_hidden_size") else "hidden_size"
    for key, value in (("vocab_size", target.vocab_size), (width_key, target.hidden_size)):
        stated = keys.size(options, key, value)
        checks.require(stated == value, f"it is for a model whose {key} is {stated}, but this model's is {value}")


def _parse_layer(raw: keys.Raw, target: ModelConfig, qk_norm: bool) -> ModelConfig:
    """Whatever family it names, the layer is Llama's, perhaps with Qwen3's head norms and a sliding window."""
    as_llama = {
        "architectures": None, "model_type": "llama", "num_hidden_layers": 1, "sliding_window": None,
        "layer_types": None,
    }  # fmt: skip
    defaults = {"vocab_size": target.vocab_size, "head_dim": 128 if qk_norm else None}
    layer = parse_config(defaults | raw | as_llama)
    if raw.get("layer_types"):
        checks.require(isinstance(raw["layer_types"], list), "layer_types must be a list")
        slides = raw["layer_types"][0] == "sliding_attention"
    else:
        slides = keys.flag(raw, "use_sliding_window") or raw.get("model_type") == "mistral"
    window = keys.size(raw, "sliding_window") if slides and raw.get("sliding_window") is not None else None
    return attrs.evolve(layer, qk_norm=qk_norm, windows=(window,))


def _taps(raw: keys.Raw, layers: int) -> tuple[int, ...]:
    # At the top, as vLLM and speculators have it, an id names a layer's input.
    # Inside eagle_config, as SGLang, SpecForge and ModelOpt have it, an id names a layer's output.
    ids, offset = raw.get(_LAYER_IDS), 0
    if not ids:
        ids, offset = keys.section(raw, "eagle_config").get(_LAYER_IDS), 1
    if not ids:
        checks.require(
            layers >= 7, f"without {_LAYER_IDS} it reads three of the model's layers, and needs 7 or more, not {layers}"
        )
        return 2, layers // 2, layers - 3
    ids = keys.whole(ids)
    checks.require(
        isinstance(ids, list) and all(checks.is_integer(id) and 0 <= id <= layers - offset for id in ids),
        f"{_LAYER_IDS} must list layers of the model, from 0 to {layers - offset}, not {ids!r:.60}",
    )
    return tuple(id + offset for id in ids)
