"""Reads `adapter_config.json` as PEFT does. An option that we would not reproduce is refused by name."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.adapters.patterns import Pattern, match_patterns

_SUPPORTED = {
    "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights", "bias", "modules_to_save",
}  # fmt: skip
# These only matter in training, or together with an option that is refused. PEFT itself overrides fan_in_fan_out.
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying", "eva_config",
    "corda_config", "astra_config", "loftq_config", "lora_ga_config",
}  # fmt: skip
# An empty object turns these on, with their defaults.
_VARIANTS = {"arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config"}
# The other initialisations rewrite the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_FIRST_NUMBER = re.compile(r"\.(\d+)\.")


class Target(NamedTuple):
    """Holds the rank and the scale with which one projection is adapted."""

    rank: int
    scale: float


def read_targets(raw: dict[str, Any], projections: Sequence[str], others: Sequence[str]) -> dict[str, Target]:
    """Return the projections that the options in `raw` select, and refuse options that select any of `others`.

    All the modules are named as PEFT names them.
    """
    _refuse_unsupported(raw)
    selector = _Selector(raw, projections, others)
    for name in others:
        if selector.is_target(name):
            raise UnsupportedError(
                f"target_modules selects {name}, which is not supported: adapt attention and MLP projections"
            )
    return {name: selector.target(name) for name in projections if selector.is_target(name)}


def listed(raw: dict[str, Any], key: str) -> list[str]:
    """Return the value of an option that is one string or a list of them, as a list."""
    values = _as_list(raw.get(key))
    if not all(isinstance(value, str) for value in values):
        raise InvalidInputError(f"{key} must be a string or a list of strings, not {raw[key]!r:.60}")
    return values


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
        is_set = bool(value) or (key in _VARIANTS and value == {})
        if is_set and key not in _SUPPORTED and key not in _WITHOUT_EFFECT:
            raise UnsupportedError(
                f"{key} {value!r:.40} is not supported: merge the adapter, or remove a key of no effect"
            )
    checks.require(raw.get("target_modules"), "target_modules is missing")
    if isinstance(raw["target_modules"], str) and _as_list(raw.get("layers_to_transform")):
        raise InvalidInputError("layers_to_transform needs target_modules to be a list, as in PEFT")
    if raw.get("layers_pattern") and raw.get("layers_to_transform") is None:
        raise InvalidInputError("layers_pattern needs layers_to_transform, as in PEFT")


class _Selector:
    """Applies PEFT's rules for which modules are adapted, and at what rank and scale."""

    def __init__(self, raw: dict[str, Any], projections: Sequence[str], others: Sequence[str]) -> None:
        self._raw = raw
        self._layers = _as_list(raw.get("layers_to_transform"))
        if not all(map(checks.is_number, self._layers)):
            raise InvalidInputError(f"layers_to_transform must list layers' numbers, not {self._layers!r:.60}")
        self._layer_patterns = [Pattern("layers_pattern", text) for text in listed(raw, "layers_pattern") if text]
        self._modules = {key: self._read_modules(key) for key in ("target_modules", "exclude_modules")}
        if str(raw["target_modules"]).lower() == "all-linear":
            self._modules["target_modules"] = set(projections)
        self._overrides = {key: self._read_overrides(key) for key in ("rank_pattern", "alpha_pattern")}

        patterns = [modules for modules in self._modules.values() if isinstance(modules, Pattern)]
        patterns += [*self._layer_patterns, *self._overrides["rank_pattern"], *self._overrides["alpha_pattern"]]
        self._matches = match_patterns(patterns, [*projections, *others])

    def is_target(self, name: str) -> bool:
        if self._selects("exclude_modules", name) or not self._selects("target_modules", name):
            return False
        targets = self._modules["target_modules"]
        if isinstance(targets, Pattern) or name in targets or not self._layers:
            return True
        return self._layer(name) in self._layers

    def target(self, name: str) -> Target:
        rank = self._value("r", "rank_pattern", name)
        alpha = self._value("lora_alpha", "alpha_pattern", name)
        if not (checks.is_number(rank) and rank == int(rank) and 0 < rank < 2**31):
            raise InvalidInputError(f"r must be a positive integer, not {rank!r:.40}")
        if not (checks.is_number(alpha) and abs(alpha) < 1e30):
            raise InvalidInputError(f"lora_alpha must be a number, not {alpha!r:.40}")
        divisor = math.sqrt(rank) if self._raw.get("use_rslora") else rank
        return Target(int(rank), alpha / divisor)

    def _read_modules(self, key: str) -> Pattern | set[str]:
        """Read a choice of modules. A string is a pattern for the whole name, and a list holds endings of names."""
        value = self._raw.get(key)
        return Pattern(key, value) if isinstance(value, str) else set(listed(self._raw, key))

    def _read_overrides(self, key: str) -> dict[Pattern, Any]:
        given = self._raw.get(key) or {}
        if not isinstance(given, dict):
            raise InvalidInputError(f"{key} must map patterns to values, not {given!r:.60}")
        return {Pattern(key, text): value for text, value in given.items()}

    def _selects(self, key: str, name: str) -> bool:
        modules = self._modules[key]
        if isinstance(modules, Pattern):
            return name in self._matches[modules]
        parts = name.split(".")
        return any(".".join(parts[start:]) in modules for start in range(len(parts)))

    def _layer(self, name: str) -> int | None:
        if not self._layer_patterns:
            found = _FIRST_NUMBER.search(name)
            return int(found[1]) if found else None
        for pattern in self._layer_patterns:
            if name in self._matches[pattern]:
                number = self._matches[pattern][name]
                return int(number) if number else None
        return None

    def _value(self, key: str, overrides_key: str, name: str) -> Any:
        """Return the value of the first pattern under `overrides_key` that matches `name`, or else that of `key`."""
        for pattern, value in self._overrides[overrides_key].items():
            if name in self._matches[pattern]:
                return value
        return self._raw.get(key, 8)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
