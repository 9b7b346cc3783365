"""Describes an engine folder for `tokenplane inspect`."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from tokenplane import DTYPES, InvalidInputError
from tokenplane_engine.checkpoints.builder_config import BuilderConfig
from tokenplane_engine.checkpoints.engine_folder import EngineFolder, read_engine
from tokenplane_engine.checkpoints.format_names import format_name
from tokenplane_engine.checkpoints.packed_file import describe_packed
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.graph.compiler import Compiler
from tokenplane_engine.models.description import DecoderDescription
from tokenplane_engine.models.loading import ModelFiles, read_model
from tokenplane_engine.runtime.profiles import make_profiles
from tokenplane_engine.speculation import eagle3

_HALF_BYTES = DTYPES["float16"].itemsize
_FLOAT_BYTES = DTYPES["float32"].itemsize
_USUAL_ROWS = 2048


def describe(folder: Path) -> dict[str, Any]:
    """Describe an engine folder.

    The memory estimate is for a full batch of the longest sequences, with a 16-bit KV cache and float32 activations.
    """
    engine = read_engine(folder)
    if engine is None:
        raise InvalidInputError(f"{folder} is not an engine folder: make one with `tokenplane build`")
    if engine.builder.eagle_draft:
        raise InvalidInputError(f"{folder} is a draft: inspect the engine that holds it")
    files = read_model(folder)
    if engine.has_packed_weights:  # Otherwise `read_model` has checked it.
        engine.verify(packed=True)
    model = files.description
    builder = engine.builder
    batch = builder.max_batch_size
    profiles = make_profiles(builder, model)
    rows = min(_USUAL_ROWS, batch * builder.max_input_len)
    outputs = max(64, batch * profiles.tree_size)
    adapter_widths = sum(sum(projection.weight.shape) for projection in model.projections)
    memory = {
        "weights": sum(tensor.nbytes for tensor in set(files.tensors.values())),
        "kv_cache": _kv_bytes(builder, model, rows),
        "state": batch * model.state_bytes,
        "activations": Compiler(model.graph, {}).activation_bytes(rows, outputs, _FLOAT_BYTES),
        "adapters": _HALF_BYTES * batch * builder.max_lora_rank * adapter_widths,
        "lm_heads": (builder.max_lm_heads + 1) * files.tensors[HEAD].nbytes if builder.max_lm_heads else 0,
    }
    about = {
        "format_version": engine.format_version,
        "model_type": model.model_type,
        "layers": dict(Counter(model.layer_kinds)),
        "vocab_size": model.vocab_size,
        "reduced_vocab_size": model.reduced_vocab_size,
        "quantization": engine.quantization or _source_formats(files),
        **_limits(engine, profiles.to_dict()),
    }
    if packed := describe_packed(engine):
        about["packed"] = packed
    if engine.calibration:
        about["calibration"] = msgspec.to_builtins(engine.calibration)
    if draft := engine.draft():
        draft.verify()
        drafter = eagle3.read_draft(draft.path, model)
        # A draft model keeps its whole KV cache, whatever its window.
        memory["draft"] = drafter.weight_bytes + _kv_bytes(builder, drafter.decoder, builder.max_kv_cache_capacity)
        draft_profiles = make_profiles(draft.builder, drafter.decoder, drafter.target_features)
        about["draft"] = _limits(draft, draft_profiles.to_dict())
    in_use = {name: size for name, size in memory.items() if size}
    in_use["total"] = sum(memory.values())
    return about | {"memory_bytes": in_use}


def _source_formats(files: ModelFiles) -> str | None:
    """Name the formats that an engine has kept from a quantised source."""
    names = {format_name(tensor.format) for tensor in files.tensors.values() if tensor.format}
    return ", ".join(sorted(names)) or None


def _limits(engine: EngineFolder, profiles: dict[str, Any]) -> dict[str, Any]:
    return {"fingerprint": engine.fingerprint, "builder_config": engine.builder.to_dict(), "profiles": profiles}


def _kv_bytes(builder: BuilderConfig, model: DecoderDescription, step_rows: int) -> int:
    """Return the size of a full batch's KV cache. A sliding-window layer holds only its window and one step's rows."""
    capacity = builder.max_kv_cache_capacity
    elements = 0
    for layer in model.kv_caches:
        positions = min(capacity, layer.window + step_rows) if layer.window else capacity
        elements += 2 * positions * layer.kv_heads * layer.head_size
    return _HALF_BYTES * builder.max_batch_size * elements
