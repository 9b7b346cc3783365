"""Reads `adapter_config.json` as PEFT does. An option that we would not reproduce is refused by name."""

import math
import re
from collections.abc import Iterable
from typing import Any

from tokenplane import InvalidInputError, UnsupportedError, checks

_READ = {
    "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights", "bias",
}  # fmt: skip
# These only matter in training, or together with an option that is refused. PEFT itself overrides fan_in_fan_out.
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "ensure_weight_tying",
}  # fmt: skip
# The other initialisations rewrite the base weights when PEFT loads the adapter, or change its product.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def read_targets(raw: dict[str, Any], modules: Iterable[str], others: Iterable[str]) -> dict[str, tuple[int, float]]:
    """The rank and the scale of each of `modules` that the options select. None of `others` may be selected."""
    _refuse_unsupported(raw)
    try:
        if refused := [name for name in others if raw["target_modules"] != "all-linear" and _is_target(raw, name)]:
            raise UnsupportedError(
                f"target_modules selects {refused[0]}, which is not supported: adapt attention and MLP projections"
            )
        targets = {name: _rank_and_scale(raw, name) for name in modules if _is_target(raw, name)}
    except re.error as error:
        raise InvalidInputError(f"{error.pattern!r:.60} is not a regular expression: {error}") from None
    checks.require(targets, f"target_modules {raw['target_modules']!r:.80} selects no projection of this model")
    return targets


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    for key, allowed in (
        ("peft_type", ("LORA",)),
        ("task_type", ("CAUSAL_LM", None)),
        ("bias", ("none", None)),
        ("init_lora_weights", (*_PLAIN_INITIALISATIONS, None)),
        ("use_rslora", (True, False, None)),
    ):
        if raw.get(key) not in allowed:
            choices = " or ".join(repr(choice) for choice in allowed if choice is not None)
            raise UnsupportedError(f"{key} {raw.get(key)!r:.40} is not supported: use {choices}")
    for key, value in raw.items():
        if value and key not in _READ and key not in _WITHOUT_EFFECT:
            raise UnsupportedError(
                f"{key} {value!r:.40} is not supported: merge the adapter, or remove a key of no effect"
            )
    checks.require(raw.get("target_modules"), "target_modules is missing")


def _is_target(raw: dict[str, Any], name: str) -> bool:
    targets = raw["target_modules"]
    if _selects(raw, "exclude_modules", name) or not (targets == "all-linear" or _selects(raw, "target_modules", name)):
        return False
    layers = _listed(raw, "layers_to_transform", int)
    if isinstance(targets, str) or name in targets or not layers:
        return True
    for pattern in _listed(raw, "layers_pattern", str) or ["layers"]:
        if found := re.match(rf"(?:.*?\.)?{pattern}\.(?P<layer>\d+)\.", name):
            return int(found["layer"]) in layers
    return False


def _selects(raw: dict[str, Any], key: str, name: str) -> bool:
    """A string is a pattern for the whole name, and a list holds the name's last parts."""
    if isinstance(raw.get(key), str):
        return re.fullmatch(raw[key], name) is not None
    return any(f".{name}".endswith(f".{ending}") for ending in _listed(raw, key, str))


def _listed(raw: dict[str, Any], key: str, kind: type) -> list[Any]:
    value = raw.get(key)
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(entry) is kind for entry in values):
        raise InvalidInputError(f"{key} must be one {kind.__name__} or a list of them, not {value!r:.60}")
    return values


def _rank_and_scale(raw: dict[str, Any], name: str) -> tuple[int, float]:
    rank, alpha = _value_for(raw, "r", "rank_pattern", name), _value_for(raw, "lora_alpha", "alpha_pattern", name)
    if not (checks.is_integer(rank) and 0 < rank < 2**31):
        raise InvalidInputError(f"r must be a positive integer, not {rank!r:.40}")
    if not (checks.is_number(alpha) and abs(alpha) < 1e30):
        raise InvalidInputError(f"lora_alpha must be a number, not {alpha!r:.40}")
    return rank, alpha / (math.sqrt(rank) if raw.get("use_rslora") else rank)


def _value_for(raw: dict[str, Any], key: str, exceptions: str, name: str) -> Any:
    patterns = raw.get(exceptions) or {}
    if not isinstance(patterns, dict):
        raise InvalidInputError(f"{exceptions} must map patterns to values, not {patterns!r:.60}")
    matching = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", name))
    return next(matching, raw.get(key, 8))
