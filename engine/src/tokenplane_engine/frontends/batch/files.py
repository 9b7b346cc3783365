"""The files of a job's model and adapters, and the check that an engine loads those that the job began with."""

import fnmatch
import hashlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from tokenplane import InvalidInputError
from tokenplane_engine.adapters.adapter import CONFIG, WEIGHTS
from tokenplane_engine.adapters.peft import find_adapter
from tokenplane_engine.checkpoints.gguf.names import all_parts
from tokenplane_engine.checkpoints.layout import TEXT_FILES
from tokenplane_engine.checkpoints.safetensors_reader import SINGLE
from tokenplane_engine.checkpoints.sentence_transformers import MODULES, module_files
from tokenplane_engine.checkpoints.stamps import Stamp, stamp
from tokenplane_engine.frontends.service import ServiceConfig
from tokenplane_engine.models.loading import fetch_model

_MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", *TEXT_FILES)
_SHA256 = re.compile("[0-9a-f]{64}")


class DigestedFile(NamedTuple):
    stamp: Stamp
    """Taken before the digest, so a change during the reading shows in it."""
    digest: str


def digest_files(config: ServiceConfig, ignored: Collection[Path]) -> dict[str, DigestedFile]:
    """Hash each file of the model and its adapters. `ignored` has the job's own files, which may lie among them."""
    paths = _find_files(config)
    return {name: DigestedFile(stamp(path), _digest(path)) for name, path in paths.items() if path not in ignored}


def stamp_files(config: ServiceConfig, expected: Mapping[str, DigestedFile]) -> dict[str, Stamp]:
    """Check that a job's files still have their `expected` contents, and return their present stamps."""
    paths = _find_files(config)
    loaded = {name for name in paths if _is_loaded(name)}
    stamps = {}
    for name in sorted(expected.keys() | loaded):
        if name not in expected or name not in paths:
            raise changed(name)
        stamps[name] = stamp(paths[name])
        if stamps[name] != expected[name].stamp and _digest(paths[name]) != expected[name].digest:
            raise changed(name)
    return stamps


def changed(name: str) -> InvalidInputError:
    """Return the error for a file that is not as it was when the job began."""
    return InvalidInputError(
        f"the model or its adapters changed under the job, or a replica's copy differs in {name}: "
        "put back the files that the job began with, then run the same command to resume"
    )


def _find_files(config: ServiceConfig) -> dict[str, Path]:
    """Return the files of the models and the adapters, under the names that the job file gives them."""
    runner = config.settings.get("runner", "auto")
    paths = _model_files(fetch_model(config.model, config.settings.get("revision"), runner=runner))
    for side in config.side_models:
        files = _model_files(fetch_model(side.model, side.revision, runner="pooling"))
        paths |= {f"{side.name}:{name}": path for name, path in files.items()}
    for name, source in config.adapters.items():
        adapter = find_adapter(source)
        paths |= {f"{name}:{file}": adapter / file for file in (CONFIG, WEIGHTS)}
    return {name: Path(os.path.realpath(path)) for name, path in sorted(paths.items()) if path.is_file()}


def _model_files(model: Path) -> dict[str, Path]:
    """Return the files of a model's folder, or the parts of a GGUF model, whose names do not matter."""
    if model.is_dir():
        files = {str(path.relative_to(model)): path for pattern in _MODEL_FILES for path in model.glob(pattern)}
        if MODULES in files:
            files |= {name: model / name for name in module_files(model)}
        return files
    parts = all_parts(model.name)
    return {f"GGUF file {number} of {len(parts)}": model.with_name(name) for number, name in enumerate(parts, 1)}


def _is_loaded(name: str) -> bool:
    """Whether the engine would read such a file, if it appeared in the model's folder."""
    return any(fnmatch.fnmatchcase(name.rpartition(":")[2], pattern) for pattern in (SINGLE, MODULES, *TEXT_FILES))


def _digest(path: Path) -> str:
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):  # The hub names a large file by its hash.
        return path.name
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()
