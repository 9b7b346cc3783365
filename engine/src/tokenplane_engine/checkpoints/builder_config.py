"""The limits and the roles that an engine is built with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane import InvalidInputError, checks, kernels
from tokenplane_engine.files import whole_numbers

MAX_BATCH_SIZE = 4096
MAX_LM_HEADS = 256
MAX_TREE_SIZE = 256

_OTHER_NAMES = {"max_num_seqs": "max_batch_size", "max_model_len": "max_kv_cache_capacity"}


def _default_input_len(config: BuilderConfig) -> int:
    capacity = config.max_kv_cache_capacity
    return min(1024, capacity) if checks.is_integer(capacity) else 1024


@attrs.frozen(kw_only=True)
class BuilderConfig:
    """The limits and roles of an engine. A default length that is past the model's own limit is lowered to it."""

    max_batch_size: int = attrs.field(default=4, validator=checks.integer(1, MAX_BATCH_SIZE))
    max_kv_cache_capacity: int = attrs.field(default=4096, validator=checks.integer(2, 2**31 - 1))
    """The longest sequence: a prompt and its output."""
    max_input_len: int = attrs.field(
        default=attrs.Factory(_default_input_len, takes_self=True), validator=checks.integer()
    )
    """The longest prompt: 1,024, or the capacity if that is less."""
    max_lora_rank: int = attrs.field(default=0, validator=checks.integer(0, kernels.MAX_LORA_RANK))
    max_lm_heads: int = attrs.field(default=0, validator=checks.integer(0, MAX_LM_HEADS))
    eagle_base: bool = attrs.field(default=False, validator=checks.flag)
    eagle_draft: bool = attrs.field(default=False, validator=checks.flag)
    max_verify_tree_size: int = attrs.field(default=60, validator=checks.integer(2, MAX_TREE_SIZE))
    max_draft_tree_size: int = attrs.field(default=60, validator=checks.integer(1, MAX_TREE_SIZE))
    trt_native_ops: bool = attrs.field(default=False, validator=checks.flag)
    """Basic kernels only, and no fused ones."""
    profiling_detailed: bool = attrs.field(default=False, validator=checks.flag)
    """Kernels' labels keep their layer and their shape."""

    def __attrs_post_init__(self) -> None:
        checks.require(not (self.eagle_base and self.eagle_draft), "eagle_base and eagle_draft exclude each other")
        if self.max_input_len > self.max_kv_cache_capacity:
            raise InvalidInputError(
                f"max_input_len {self.max_input_len} is above max_kv_cache_capacity {self.max_kv_cache_capacity}"
            )

    @classmethod
    def from_dict(cls, given: Any) -> BuilderConfig:
        """Read a JSON object, in which any key may be absent. `max_num_seqs` and `max_model_len` are understood too."""
        return cls(**own_names(given))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that an engine stores, without the keys that have no effect."""
        has_effect = {
            "max_verify_tree_size": self.eagle_base,
            "max_draft_tree_size": self.eagle_draft,
            "profiling_detailed": self.profiling_detailed,
            "max_lm_heads": self.max_lm_heads > 0,
        }
        stored = {}
        for key, value in attrs.asdict(self).items():
            if has_effect.get(key, True):
                stored[key] = value if isinstance(value, bool) else int(value)  # It may be one of NumPy's integers.
        return stored


def own_names(given: Any) -> dict[str, Any]:
    """Return `given` under the names of `BuilderConfig`'s fields. JSON has one kind of number, so 8.0 is 8."""
    checks.require(isinstance(given, Mapping), f"a builder configuration is an object, not {given!r:.40}")
    known = attrs.fields_dict(BuilderConfig)
    named: dict[str, Any] = {}
    for key, written in given.items():
        name = _OTHER_NAMES.get(key, key)
        checks.require(name in known, f"{key!r:.40} is not a builder setting: use {', '.join(known)}")
        value = whole_numbers(written)
        if name in named and named[name] != value:
            raise InvalidInputError(f"{name} is given twice, as {named[name]!r:.20} and {value!r:.20}")
        named.setdefault(name, value)
    return named
