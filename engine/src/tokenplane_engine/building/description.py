"""What `tokenplane inspect` says of an engine."""

from pathlib import Path
from typing import Any

from tokenplane import InvalidInputError
from tokenplane_engine.checkpoints.builder_config import BuilderConfig
from tokenplane_engine.checkpoints.engine_folder import EngineFolder, read_engine
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.families import projections
from tokenplane_engine.models.loading import read_model
from tokenplane_engine.running.footprint import activation_bytes, state_bytes
from tokenplane_engine.runtime.profiles import make_profiles
from tokenplane_engine.speculation import eagle3

_USUAL_ROWS = 2048


def describe(folder: Path) -> dict[str, Any]:
    """Memory is for a full batch of the longest sequences, with 16-bit pages and float32 activations."""
    engine = read_engine(folder)
    if engine is None:
        raise InvalidInputError(f"{folder} is not an engine folder: make one with `tokenplane build`")
    if engine.builder.eagle_draft:
        raise InvalidInputError(f"{folder} is a draft: inspect the engine that holds it")
    model, builder = read_model(folder), engine.builder
    config, batch, profiles = model.config, builder.max_batch_size, make_profiles(builder, model.config)
    rows, widths = min(_USUAL_ROWS, batch * builder.max_input_len), sum(map(sum, projections(config).values()))
    memory = {
        "weights": sum(tensor.nbytes for tensor in set(model.tensors.values())),
        "kv_cache": _kv_bytes(builder, config),
        "state": batch * state_bytes(config),
        "activations": activation_bytes(config, rows, max(64, batch * profiles.tree_size), "float32"),
        "adapters": 2 * batch * builder.max_lora_rank * widths,
        "lm_heads": (builder.max_lm_heads + 1) * model.tensors[HEAD].nbytes if builder.max_lm_heads else 0,
    }
    about = {
        "format_version": engine.format_version,
        "model_type": config.family,
        "layers": {kind: config.kinds.count(kind) for kind in dict.fromkeys(config.kinds)},
        "vocab_size": config.vocab_size,
        "reduced_vocab_size": config.reduced_vocab_size,
        "quantization": engine.quantization,
        **_limits(engine, profiles.to_dict()),
    }
    if draft := engine.draft():
        draft.verify()
        own = eagle3.read_draft(draft.path, config)
        memory["draft"] = own.weight_bytes + _kv_bytes(builder, own.config)
        draft_profiles = make_profiles(draft.builder, own.config, len(own.taps) * config.hidden_size)
        about["draft"] = _limits(draft, draft_profiles.to_dict())
    return about | {
        "memory_bytes": {name: size for name, size in memory.items() if size} | {"total": sum(memory.values())}
    }


def _limits(engine: EngineFolder, profiles: dict[str, Any]) -> dict[str, Any]:
    return {"fingerprint": engine.fingerprint, "builder_config": engine.builder.to_dict(), "profiles": profiles}


def _kv_bytes(builder: BuilderConfig, config: ModelConfig) -> int:
    positions = builder.max_batch_size * builder.max_kv_cache_capacity
    return 2 * 2 * positions * config.attention_layers * config.kv_heads * config.head_size
