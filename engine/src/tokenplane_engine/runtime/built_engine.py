"""Applies an engine folder's profiles as the defaults and the upper limits of `LLM`'s settings."""

from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane import InvalidInputError, hookimpl, kernels
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.checkpoints.engine_folder import EngineFolder
from tokenplane_engine.graph.compiler import Labels
from tokenplane_engine.models.description import read_description
from tokenplane_engine.runtime.profiles import Profiles, make_profiles
from tokenplane_engine.runtime.settings import Settings, rebuild_with
from tokenplane_engine.speculation.config import TREE_METHODS


class BasicKernelsOnly:
    """An extension that declines each fused kernel, so that core decomposes it into basic ones."""

    contract_version = 2

    @hookimpl(tryfirst=True)
    def supports(self, kernel: kernels.Kernel) -> bool | None:
        """Decline a kernel that can be decomposed, and leave any other to the backend."""
        return False if kernel.decompose() else None


def settings_within(engine: EngineFolder, given: Mapping[str, Any]) -> Settings:
    """Return the settings for an engine folder, given `LLM`'s keywords."""
    builder = engine.builder
    if builder.eagle_draft:
        raise InvalidInputError(f"{engine.path} is a draft: open the engine that holds it")
    profiles = make_profiles(builder, read_description(engine.path))
    speculative = _speculative(engine, profiles, given["speculative"])
    settings = Settings(**{**given, "speculative": speculative})
    for name, most, option in (
        ("max_num_seqs", profiles.batch, "max_batch_size"),
        ("max_model_len", profiles.capacity, "max_kv_cache_capacity"),
        ("max_lora_rank", profiles.lora_rank, "max_lora_rank"),
        ("max_lm_heads", builder.max_lm_heads, "max_lm_heads"),
    ):
        _require_within(name, getattr(settings, name), most, option)
    rows = settings.max_num_batched_tokens
    most_rows = profiles.batch * max(profiles.input_length, profiles.tree_size)
    if rows and rows > most_rows:
        remedy = rebuild_with("max_input_len", ceil_div(rows, profiles.batch))
        raise InvalidInputError(f"max_num_batched_tokens {rows} is above this engine's {most_rows}: {remedy}")
    if engine.quantization and settings.quantization not in (None, engine.quantization):
        remedy = rebuild_with("quantization", settings.quantization)
        raise InvalidInputError(f"this engine's weights are {engine.quantization}: {remedy}")
    return attrs.evolve(
        settings,
        max_model_len=settings.max_model_len or profiles.capacity,
        max_lora_rank=settings.max_lora_rank or profiles.lora_rank,
        max_lm_heads=settings.max_lm_heads or builder.max_lm_heads,
        quantization=engine.quantization or settings.quantization,
        profiles=profiles,
        speculation_asked=given["speculative"] is not None,
        length_asked=settings.max_model_len is not None,
        stored_quantized=engine.quantization is not None,
        labels=Labels.SHAPES if builder.profiling_detailed else Labels.PLAIN,
    )


def _speculative(engine: EngineFolder, profiles: Profiles, given: Any) -> Any:
    """Complete and check the `speculative` setting. Draft trees need an engine folder built as an EAGLE base."""
    draft = engine.draft() if engine.builder.eagle_base else None
    if given is None and draft:
        given = {"method": "eagle3"}
    if not isinstance(given, Mapping) or given.get("method") not in TREE_METHODS:
        return given
    if not engine.builder.eagle_base:
        raise InvalidInputError(
            f"this engine verifies no trees: build it again with --eagle-base for {given['method']}"
        )
    limits: dict[str, Any] = {"max_verify_tree_size": profiles.tree_size}
    if draft and given["method"] == "eagle3" and "model" not in given:
        draft.verify()
        given = {**given, "model": draft.path}
        limits["max_draft_tree_size"] = draft.builder.max_draft_tree_size
    for name, most in limits.items():
        _require_within(name, given.get(name), most, name)
    return {**limits, **given}


def _require_within(name: str, value: Any, most: int, option: str) -> None:
    """Refuse a setting above the engine folder's limit, and name the build option that raises the limit."""
    if isinstance(value, int) and value > most:
        raise InvalidInputError(f"{name} {value} is above this engine's {most}: {rebuild_with(option, value)}")
