"""Turns a checkpoint, a GGUF file or an ONNX export into an engine folder."""

import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
import numpy as np

from tokenplane import Array, Backend, InvalidInputError, PluginError, UnsupportedError, checks, inspect_backend
from tokenplane_engine.building.onnx import import_onnx
from tokenplane_engine.building.packing import add_packed_weights
from tokenplane_engine.building.placing import check_no_additions, check_replaceable, place, workspace
from tokenplane_engine.checkpoints.builder_config import BuilderConfig
from tokenplane_engine.checkpoints.engine_folder import (
    DRAFT,
    PACKED_FILES,
    EngineFolder,
    add_to_seal,
    read_engine,
    seal,
)
from tokenplane_engine.checkpoints.engine_weights import write_engine_weights
from tokenplane_engine.checkpoints.generation_config import read_generation_config
from tokenplane_engine.checkpoints.hub_cache import commit_of
from tokenplane_engine.checkpoints.layout import PICTURE_FILES, TEXT_FILES
from tokenplane_engine.checkpoints.quantize import refuse_second_rounding
from tokenplane_engine.checkpoints.safetensors_reader import SINGLE
from tokenplane_engine.checkpoints.safetensors_writer import Pending, write_tensors
from tokenplane_engine.checkpoints.source import find_files, find_onnx, log_commit
from tokenplane_engine.files import File, read_json, read_text
from tokenplane_engine.models.description import ModelDescription, read_description
from tokenplane_engine.models.gguf_folder import GgufFolder, ModelFolder, as_folder
from tokenplane_engine.models.loading import VOCAB_MAP_FILE, fetch_model, open_tokenizer, read_model
from tokenplane_engine.models.tasks import find_task
from tokenplane_engine.models.tower_files import copy_tower
from tokenplane_engine.runtime.profiles import make_profiles

if TYPE_CHECKING:
    from tokenplane_engine.building.calibration.plan import Calibration

Location = str | os.PathLike[str]

_DEFAULTS = BuilderConfig()
_SHARED_WITH_DRAFT = (
    "max_batch_size", "max_kv_cache_capacity", "max_input_len", "trt_native_ops", "profiling_detailed",
)  # fmt: skip

log = logging.getLogger("tokenplane")


def build(
    source: Location,
    engine_dir: Location,
    config: BuilderConfig | None = None,
    *,
    revision: str | None = None,
    quantization: str | None = None,
    calibration: Location | None = None,
    backend: str | type[Backend] = "auto",
    vocab_map: Location | None = None,
    pack: bool = True,
) -> BuilderConfig:
    """Build `source`, a hub name, a model folder, a GGUF file or an ONNX folder, and return the limits that were set.

    `revision` is the branch, tag or commit of a source on the hub.
    `calibration` guides the quantisation: it is a file of text, or "self" for text that the model writes.
    The model then runs on `backend`. With `pack`, the engine also holds its weights as that backend stores them, which
    doubles its size, and lets it start there at once. It opens on any backend all the same.
    An EAGLE draft goes into the `engine_dir` of its base. `vocab_map` is a safetensors file of the ids to keep.
    """
    checks.require(isinstance(config, BuilderConfig | None), f"config must be a BuilderConfig, not {config!r:.40}")
    checks.require(
        quantization in (None, "int8", "int4"), f"quantization must be int8 or int4, not {quantization!r:.40}"
    )
    checks.require(isinstance(pack, bool), f"pack must be True or False, not {pack!r:.40}")
    if pack and isinstance(backend, str) and backend != "auto":
        info = inspect_backend(backend.partition(":")[0])
        if info.state == "missing":  # A mistyped name is an error now, and not a warning at the end.
            raise PluginError(info.reason)
    engine = _as_path("engine_dir", engine_dir).resolve()
    vocab_map_file = None if vocab_map is None else _as_path("vocab_map", vocab_map)
    config = config or _DEFAULTS
    checks.require(engine.name, f"{engine} cannot be an engine: name a new folder")
    checks.require(calibration is None or not config.eagle_draft, "calibration belongs to the base, not to its draft")
    plan = None if calibration is None else _plan_calibration(calibration, quantization, backend)
    target = engine / DRAFT if config.eagle_draft else engine
    with workspace(engine) as work:
        check_no_additions(target)
        finished = work / "new"
        finished.mkdir()
        if config.eagle_draft:
            checks.require(vocab_map is None, "vocab_map belongs to the base engine, not to its draft")
            config = _write_draft(source, revision, _base_engine(engine, quantization), finished, config)
        else:
            checkpoint = _find_checkpoint(source, revision, work)
            _copy_text_files(checkpoint, finished)
            check_replaceable(target, finished)  # Before the weights, which take long. `place` checks again.
            config = _write_engine(checkpoint, finished, config, quantization, plan, vocab_map_file)
            if pack and add_packed_weights(finished, backend, quantization, swappable_head=config.max_lm_heads > 0):
                add_to_seal(finished, PACKED_FILES)
        had_draft = (target / DRAFT).exists()
        place(finished, target)
    if had_draft:
        log.warning("the old engine's draft went with it: build the draft again")
    return config


def _as_path(name: str, value: Location) -> Path:
    checks.require(isinstance(value, str | os.PathLike) and str(value), f"{name} must be a path, not {value!r:.40}")
    return Path(value).expanduser()


def _plan_calibration(calibration: Location, quantization: str | None, backend: str | type[Backend]) -> "Calibration":
    from tokenplane_engine.building.calibration.plan import Calibration  # Other builds start sooner without it.

    if quantization is None:
        raise InvalidInputError("calibration needs a quantization: add int4 or int8")
    return Calibration.of(
        None if calibration == "self" else _as_path("calibration", calibration), quantization, backend
    )


def _find_checkpoint(source: Location, revision: str | None, work: Path) -> ModelFolder:
    """Return the checkpoint to build from. An ONNX export is first converted to one, inside `work`."""
    if export := find_onnx(source, revision=revision, check_config=read_description):
        log_commit(source, commit_of(export))
        imported = work / "imported"
        imported.mkdir()
        import_onnx(export, imported)
        return imported
    path = fetch_model(source, revision)
    log_commit(source, commit_of(path))
    checks.require(read_engine(path) is None, f"{path} is an engine already: build from its checkpoint")
    folder = as_folder(path)
    if find_task(folder) != "generate":
        raise UnsupportedError(f"{source} embeds or scores, and such a model is not built: run its checkpoint")
    return folder


def _copy_text_files(source: ModelFolder, folder: Path) -> None:
    if isinstance(source, GgufFolder):
        names = list(source.text_files)
    else:
        patterns = (*TEXT_FILES, *PICTURE_FILES)
        names = [path.relative_to(source).as_posix() for pattern in patterns for path in source.glob(pattern)]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(_stored_form(name, source / name))


def _write_engine(
    source: ModelFolder,
    folder: Path,
    builder: BuilderConfig,
    quantization: str | None,
    calibration: "Calibration | None",
    vocab_map: Path | None,
) -> BuilderConfig:
    """Write an engine's weights and `config.json` into `folder`, and return the limits that it has."""
    model = read_model(source, vocab_map)
    refuse_second_rounding(model.tensors, quantization)
    raw = read_json(source / "config.json")
    builder = _fit_to_model(builder, model.description)
    ends = read_generation_config(source, open_tokenizer(source).eos_id).eos_token_ids
    if model.vocab_map is not None:
        _require_kept(
            model.vocab_map, [end for end in ends if 0 <= end < model.description.vocab_size], "the end token"
        )
        _write_ids(folder / VOCAB_MAP_FILE, "vocab_map", model.vocab_map)
        raw["reduced_vocab_size"] = len(model.vocab_map)
    elif (source / VOCAB_MAP_FILE).exists():
        log.warning("%s is not used: config.json has no reduced_vocab_size", source / VOCAB_MAP_FILE)
    tensors = model.tensors
    about: dict[str, Any] = {"quantization": quantization}
    if calibration:
        tensors, report = calibration.run(model, folder.parent)
        about["calibration"] = msgspec.to_builtins(report)
    write_engine_weights(folder, tensors, quantization)
    copy_tower(source, model.description, folder)
    _seal(folder, raw, builder, make_profiles(builder, model.description).to_dict(), **about)
    return builder


def _fit_to_model(builder: BuilderConfig, model: ModelDescription) -> BuilderConfig:
    """Lower the default lengths to the model's limit, and refuse any other that is above it."""
    lengths = {name: getattr(builder, name) for name in ("max_kv_cache_capacity", "max_input_len")}
    for name, value in lengths.items():
        if value > model.max_length and value != getattr(_DEFAULTS, name):
            raise InvalidInputError(f"{name} {value} is above the model's limit of {model.max_length}")
    capacity, input_len = (min(value, model.max_length) for value in lengths.values())
    return attrs.evolve(builder, max_kv_cache_capacity=capacity, max_input_len=input_len)


def _base_engine(engine: Path, quantization: str | None) -> EngineFolder:
    """Return the engine that a draft is to be built into."""
    base = read_engine(engine)
    if base is None or not base.builder.eagle_base:
        raise InvalidInputError(f"a draft is built into its base, so first build {engine} with --eagle-base")
    if quantization not in (None, base.quantization):
        raise InvalidInputError(f"a draft takes the quantization of its base, which is {base.quantization}")
    return base


def _write_draft(
    source: Location, revision: str | None, base: EngineFolder, folder: Path, builder: BuilderConfig
) -> BuilderConfig:
    """Write an EAGLE-3 draft into `folder`. It runs in its base's steps and cache blocks, so it has the same limits."""
    from tokenplane_engine.speculation import eagle3

    shared = {name: getattr(base.builder, name) for name in _SHARED_WITH_DRAFT}
    for name, value in (shared | {"max_lora_rank": 0, "max_lm_heads": 0}).items():
        own = getattr(builder, name)
        if own not in (value, getattr(_DEFAULTS, name)):
            raise InvalidInputError(f"{name} {own} cannot be set for a draft: it belongs to the base")
    builder = attrs.evolve(builder, **shared)
    target = read_model(base.path)
    draft_folder = find_files(source, "eagle3 drafter", ("config.json", "*.safetensors"), revision=revision)
    log_commit(source, commit_of(draft_folder))
    draft = eagle3.read_draft(draft_folder, target.description)
    if target.vocab_map is not None:
        _require_kept(target.vocab_map, draft.target_ids, "the draft's token")
    stored = draft.files.tensors.items()
    write_tensors(folder / SINGLE, {name: Pending(one.shape, one.dtype, one.load) for name, one in stored})
    _write_ids(folder / "d2t.safetensors", "d2t", draft.target_ids - np.arange(len(draft.target_ids)))
    profiles = make_profiles(builder, draft.decoder, draft.target_features).to_dict()
    _seal(folder, draft.files.config, builder, profiles, base_fingerprint=base.fingerprint)
    return builder


def _seal(folder: Path, raw: dict[str, Any], builder: BuilderConfig, profiles: dict[str, Any], **about: Any) -> None:
    own = {key: value for key, value in raw.items() if key != "_name_or_path"}  # It names someone's disk.
    seal(folder, own | {"builder_config": builder.to_dict(), "profiles": profiles}, **about)


def _require_kept(vocab_map: Array, tokens: Any, what: str) -> None:
    """Check that the reduced vocabulary has all of `tokens`."""
    dropped = np.setdiff1d(tokens, vocab_map)
    if len(dropped):
        raise InvalidInputError(f"vocab_map lacks {what} {dropped[0]}: add it")


def _write_ids(path: Path, name: str, ids: Array) -> None:
    write_tensors(path, {name: Pending(ids.shape, np.dtype(np.int32), lambda: ids)})


def _stored_form(name: str, path: File) -> bytes:
    """Return the bytes that an engine holds for one of its source's `TEXT_FILES`."""
    if name == "tokenizer.model":  # SentencePiece's file is binary.
        return path.read_bytes()
    if name == "tokenizer.json":  # It is parsed at each start, and half of it may be indentation.
        return json.dumps(read_json(path), ensure_ascii=False, separators=(",", ":")).encode()
    return read_text(path).encode()
