"""What `tokenplane inspect` says of a model: whether it runs on a backend, with what memory and which fallbacks."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

import tokenplane as tp
from tokenplane import Device, kernels
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.checkpoints.format_names import format_name
from tokenplane_engine.checkpoints.generation_config import read_generation_config
from tokenplane_engine.checkpoints.hub_cache import commit_of
from tokenplane_engine.checkpoints.source import find_hub_gguf, find_model, log_commit
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.device_limits import free_memory
from tokenplane_engine.inspection.dry_run import DryRun, dry_run
from tokenplane_engine.inspection.fallbacks import find_fallbacks, holds
from tokenplane_engine.inspection.unread_model import read_without_weights
from tokenplane_engine.llm import settings_with_defaults
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.gguf_folder import GgufFolder, ModelFolder, as_folder
from tokenplane_engine.models.loading import ModelFiles, open_tokenizer
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.text.tokenizer import Tokenizer

_REFUSALS = (tp.UnsupportedError, tp.InvalidInputError, tp.OutOfMemoryError)
_ENOUGH_BYTES = 1 << 60


def forecast(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    backend: str | type[tp.Backend] = "auto",
    backend_options: Mapping[str, Any] | None = None,
    tensor_parallel_size: int | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Describe what `LLM` would do with these arguments. No weight is downloaded or loaded.

    If `LLM` would refuse the model, `runs` is false, and the result holds the `reason` and all that is known by then.
    A model, a backend or a setting that does not exist is an error.
    """
    settings = settings_with_defaults(**keywords)
    about: dict[str, Any] = {}
    with tp.open_device(backend, options=backend_options, tensor_parallel_size=tensor_parallel_size) as device:
        try:
            folder = _find_without_weights(model, revision)
        except tp.UnsupportedError as error:  # Its weights are in another format.
            return {"runs": False, "reason": str(error)}
        log_commit(model, commit_of(Path(folder)))
        try:
            _describe(about, device, folder, settings)
        except _REFUSALS as error:
            return {"runs": False, "reason": str(error), **about}
    return {"runs": True, "reason": None, **about}


def _find_without_weights(model: str | os.PathLike[str], revision: str | None) -> ModelFolder:
    if gguf := find_hub_gguf(model, revision):
        return GgufFolder(gguf)
    return as_folder(find_model(model, revision=revision, with_weights=False))


def _describe(about: dict[str, Any], device: Device, folder: ModelFolder, settings: Settings) -> None:
    """Add to `about` step by step, so that a refusal leaves what is known by then."""
    files = read_without_weights(folder)
    model = files.description
    total, active = _count_parameters(model)
    about.update(
        model_type=model.model_type,
        layers=dict(Counter(model.layer_kinds)),
        parameters=total,
        active_parameters=active,
        vocab_size=model.vocab_size,
        max_length=model.max_length,
        backend=device.name,
        device=device.capabilities.device_name,
        tensor_parallel_size=device.capabilities.tensor_parallel_size,
    )
    if isinstance(folder, GgufFolder):
        about["gguf_bytes"] = folder.gguf.bytes_by_type()
    tokenizer = open_tokenizer(folder)
    read_generation_config(folder, tokenizer.eos_id)

    free = free_memory(device)
    free_bytes = about["free_bytes"] = free.size if free.is_known else None
    try:
        run = dry_run(device, None if free_bytes is None else max(1, free_bytes), files, tokenizer, settings)
    except tp.OutOfMemoryError:
        about |= _needs(device, files, _dry_run_with_room(device, files, tokenizer, settings))
        raise
    about |= _needs(device, files, run)
    about["kv_cache"] = {"bytes": run.cache_bytes, "longest_sequence": run.capacity}


def _count_parameters(model: ModelDescription) -> tuple[int, int]:
    """Count all the parameters, and those that one token uses. A tied LM head counts once."""
    shapes = [shape for name, shape in model.tensor_shapes.items() if not (name == HEAD and model.tied_embeddings)]
    total = sum(map(math.prod, shapes))
    has_experts = any(node.kernel is kernels.Experts for node in model.graph.nodes)
    return total, model.active_parameters if has_experts else total


def _dry_run_with_room(device: Device, files: ModelFiles, tokenizer: Tokenizer, settings: Settings) -> DryRun:
    """Measure a model that does not fit, as if the device were larger and had a cache for one context."""
    block_size = settings.block_size or device.capabilities.default_block_size
    blocks = ceil_div(settings.context_length(files.description.max_length), block_size)
    one_context = tp.PagedKVCacheConfig(max_num_blocks=blocks)
    settings = attrs.evolve(settings, kv_cache=one_context, num_blocks=None, kv_cache_memory_bytes=None)
    return dry_run(device, _ENOUGH_BYTES, files, tokenizer, settings)


def _needs(device: Device, files: ModelFiles, run: DryRun) -> dict[str, Any]:
    """Return the memory that one sequence of the whole context needs, and the kernels that would fall back."""
    by_format: Counter[str] = Counter()
    for spec in run.weights:
        if holds(device, spec):
            name = format_name(spec.quantization) if spec.quantization else spec.own_format or spec.dtype
            by_format[name] += device.capabilities.stored_bytes(spec)
    memory = {
        "weights": by_format.total(),
        "kv_cache": run.context_bytes,
        "state": files.description.state_bytes,
        "activations": run.activation_bytes,
        "rotary_tables": run.rotary_bytes,
    }
    fallbacks = find_fallbacks(device, run.step_kernels)
    return {
        "max_model_len": run.max_length,
        "max_num_batched_tokens": run.max_rows,
        "kv_cache_dtype": run.kv_cache_dtype,
        "kv_bytes_per_token": run.token_bytes,
        "weight_bytes": dict(by_format.most_common()),
        "memory_bytes": memory | {"total": sum(memory.values())},
        "fallbacks": [attrs.asdict(fallback) for fallback in fallbacks.declined],
        "fallback_weight_bytes": fallbacks.host_bytes,
        "unasked_kernels": list(fallbacks.unasked),
    }
