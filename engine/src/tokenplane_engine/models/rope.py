"""Rotary position tables, and the scalings that stretch them."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.models import keys

# Each kind's required settings, and its optional ones.
_KINDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "dynamic": (("factor",), ()),  # It only acts past max_position_embeddings, where no request may go.
    "linear": (("factor", "original_max_position_embeddings"), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor", "original_max_position_embeddings"),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
}
# The families with three axes of position: how many pairs time, height and width have by default.
_SECTIONS = {"qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10]}


@attrs.frozen(kw_only=True)
class RopeConfig:
    kind: str
    theta: float
    settings: Mapping[str, float]
    truncate: bool
    fraction: float = 1.0
    """Of each head that is rotated."""
    sections: tuple[int, ...] = ()

    @property
    def gain(self) -> float:
        """The factor by which a rotation scales keys and queries."""
        return self._yarn_gain() if self.kind == "yarn" else 1.0

    def size(self, head_size: int) -> int:
        return int(head_size * self.fraction)

    def context_length(self, max_position_embeddings: int) -> int:
        """The positions that the model can take. A linear or YaRN scaling stretches the original ones by its factor."""
        if self.kind not in ("linear", "yarn"):
            return max_position_embeddings
        stretched = self.settings["original_max_position_embeddings"] * self.settings["factor"]
        return max(max_position_embeddings, int(stretched))

    def tables(self, length: int, head_size: int) -> tuple[Array, Array]:
        """cos and sin, each [length, size / 2]."""
        return self.table(np.cos, length, head_size), self.table(np.sin, length, head_size)

    def table(self, function: np.ufunc, length: int, head_size: int) -> Array:
        """One of those two. A long context's tables are large, so they can be made one at a time."""
        return self._rotations(function, np.arange(length)[:, None], self.size(head_size))

    def rows(self, positions: Array, head_size: int) -> tuple[Array, Array]:
        """The same for positions of [3, rows]. The axes take turns at the pairs, and time has what is left."""
        axes = np.zeros(self.size(head_size) // 2, np.intp)
        for axis in (1, 2):
            axes[axis : 3 * self.sections[axis] : 3] = axis
        by_pair, size = positions[axes].T, self.size(head_size)
        return self._rotations(np.cos, by_pair, size), self._rotations(np.sin, by_pair, size)

    def _rotations(self, function: np.ufunc, positions: Array, size: int) -> Array:
        frequencies: Array = self.theta ** -(np.arange(0, size, 2) / size)
        stretched = frequencies / self.settings.get("factor", 1)
        if self.kind == "linear":
            frequencies = stretched
        elif self.kind in ("llama3", "yarn"):
            kept = self._llama3_kept(frequencies) if self.kind == "llama3" else self._yarn_kept(size)
            frequencies = kept * frequencies + (1 - kept) * stretched
        # The angles are float32, as they were when these models were trained.
        values: Array = np.ascontiguousarray(positions, np.float32) * frequencies.astype(np.float32)
        function(values, out=values)
        values *= np.float32(self.gain)
        return values

    def _llama3_kept(self, frequencies: Array) -> Array:
        """The share of each frequency that is not stretched, by its turns over the original context."""
        turns = frequencies * self.settings["original_max_position_embeddings"] / math.tau
        low, high = self.settings["low_freq_factor"], self.settings["high_freq_factor"]
        return np.clip((turns - low) / max(high - low, 1e-12), 0, 1)

    def _yarn_kept(self, size: int) -> Array:
        """The same share, falling along the pairs from the one with `beta_fast` turns to `beta_slow`."""
        context = self.settings["original_max_position_embeddings"]
        first, last = (
            size / 2 * math.log(context / (turns * math.tau), self.theta)
            for turns in (self.settings.get("beta_fast", 32), self.settings.get("beta_slow", 1))
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        return np.asarray(1 - np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1))

    def _yarn_gain(self) -> float:
        settings = self.settings
        growth = 0.1 * math.log(max(settings["factor"], 1))
        if "attention_factor" in settings:
            return settings["attention_factor"]
        if "mscale" in settings and "mscale_all_dim" in settings:
            return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
        return 1 + growth


def read_rope(raw: dict[str, Any], max_length: int) -> RopeConfig:
    """Reads both spellings: `rope_parameters`, and the older `rope_theta` with `rope_scaling`."""
    family = raw.get("model_type")
    if family == "nemotron_h":
        return RopeConfig(kind="default", theta=10_000.0, settings={}, truncate=True, fraction=0.0)
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = raw.get(key) or {}
    checks.require(isinstance(given, dict), f"{key} must be an object, not {given!r}")
    if any(isinstance(value, dict) for value in given.values()):
        raise UnsupportedError(f"{key} for each type of layer is not supported")
    kind = given.get("rope_type", given.get("type", "default"))
    if not isinstance(kind, str) or kind not in _KINDS:
        raise UnsupportedError(f"rope_type {kind!r} is not supported: use one of {', '.join(_KINDS)}")
    fraction = given.get("partial_rotary_factor", raw.get("partial_rotary_factor", 0.25 if family == "qwen3_5" else 1))
    fraction = 1 if fraction is None else fraction
    if fraction != 1 and family != "qwen3_5":
        raise UnsupportedError(f"partial_rotary_factor is not supported for {family}")
    checks.require(
        checks.is_number(fraction) and 0 < fraction <= 1, f"partial_rotary_factor must be from 0 to 1, not {fraction!r}"
    )
    theta = given.get("rope_theta", raw.get("rope_theta", 10_000))
    checks.require(checks.is_number(theta) and theta > 1, f"rope_theta must be a number above 1, not {theta!r}")

    original = "original_max_position_embeddings"
    given = given | {original: raw.get(original, given.get(original, max_length))}
    if kind == "linear" and given[original] is None:
        given[original] = max_length
    if kind == "yarn" and given.get("factor") is None and checks.is_number(given[original]) and given[original]:
        given["factor"] = max_length / given[original]
    required, optional = _KINDS[kind]
    settings: dict[str, Any] = {name: given.get(name) for name in required} | {
        name: given[name] for name in optional if given.get(name)
    }
    if kind == "yarn" and given.get("attention_factor") is not None:  # Unlike the others, its 0 is not "unset".
        settings["attention_factor"] = given["attention_factor"]
    for name, value in settings.items():
        if not (checks.is_number(value) and 1e-12 <= value <= 1e12):
            raise InvalidInputError(
                f"{key} of type {kind} needs {name} to be a positive number, from 1e-12 to 1e12, not {value!r}"
            )
    return RopeConfig(
        kind=kind,
        theta=float(theta),
        settings=settings,
        truncate=bool(given.get("truncate", True)),
        fraction=fraction,
        sections=_sections(given, _SECTIONS[family]) if family in _SECTIONS else (),
    )


def _sections(given: dict[str, Any], default: list[int]) -> tuple[int, ...]:
    if given.get("mrope_interleaved") is False:
        raise UnsupportedError("mrope_interleaved false is not supported")
    sections = keys.whole(given.get("mrope_section", default))
    checks.require(
        isinstance(sections, list)
        and len(sections) == 3
        and all(checks.is_integer(n) and 0 <= n < 2**31 for n in sections),
        f"mrope_section must be three counts, not {sections!r:.40}",
    )
    return tuple(sections)
