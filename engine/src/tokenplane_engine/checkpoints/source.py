"""Turns what the user named, a local path or a hub repository, into a folder of files or a GGUF file.

A local folder wins over a hub name that is spelt the same. A complete copy in the hub's cache needs no network.
"""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

from tokenplane import InvalidInputError
from tokenplane_engine.checkpoints.engine_folder import EngineFolder, read_engine
from tokenplane_engine.checkpoints.gguf import GgufFile
from tokenplane_engine.checkpoints.gguf.header import has_signature
from tokenplane_engine.checkpoints.gguf.names import all_parts, choose_model, is_gguf, list_models, require_parts
from tokenplane_engine.checkpoints.hub import Repository
from tokenplane_engine.checkpoints.hub_cache import cached_snapshot, commit_of
from tokenplane_engine.checkpoints.hub_gguf import GgufCheck, cached_gguf, fetch_gguf, peek_gguf
from tokenplane_engine.checkpoints.hub_models import ConfigCheck, fetch_checkpoint, fetch_onnx, fetch_pooling_files
from tokenplane_engine.checkpoints.layout import (
    GRAPHS,
    check_weight_format,
    has_only_onnx,
    has_safetensors,
    list_ggufs,
    require_files,
)
from tokenplane_engine.checkpoints.safetensors_reader import INDEX, SINGLE

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TAG = re.compile(r"\w.{0,255}")
_REVISION = re.compile(r"\w[\w.+@=-]*(/\w[\w.+@=-]*)*")
_MAX_REVISION_LENGTH = 200

commit_log = logging.getLogger("tokenplane.commit")
"""Says at INFO which commit a hub model was read from."""


def find_model(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    check_config: ConfigCheck | None = None,
    check_gguf: GgufCheck | None = None,
    with_weights: bool = True,
) -> Path:
    """Return the folder or the GGUF file of a local model, or of a hub model, which is downloaded if need be.

    `revision` is a branch, tag or commit on the hub. `check_config` or `check_gguf` is called before any weights
    download, so that a model that cannot run is refused early. Unless `with_weights`, only a checkpoint's small files
    download.
    """
    path = _as_path(model)
    if path is None:
        raise InvalidInputError(f"model must be a hub name, a folder or a GGUF file, not {model!r}")
    _check_revision(revision, path)
    if os.path.isdir(path):
        return _model_in(path)
    if os.path.exists(path):
        return _model_file(path)
    if tagged := _split_tag(model):
        owner, tag = tagged
        folder = Path(os.path.expanduser(owner))
        _check_revision(revision, folder)
        if os.path.isdir(folder):
            return folder / choose_model(owner, list_ggufs(folder), tag)[0]
        return fetch_gguf(owner, tag, revision, check_gguf)
    if path.suffix == ".gguf":
        raise InvalidInputError(f"there is no file {path}. For one on the hub, give owner/name:{path.name}")
    if not _is_hub_name(model):
        raise InvalidInputError(f"there is no model folder {path}")
    return fetch_checkpoint(model, revision, check_config, with_weights=with_weights)


def find_pooling_files(model: object, revision: str | None, folder: Path) -> None:
    """Complete the folder that `find_model` gave with sentence-transformers' files, if it is a hub model's."""
    if _is_hub_name(model):
        fetch_pooling_files(model, revision, folder)


def find_hub_gguf(model: object, revision: str | None) -> GgufFile | None:
    """Read only the headers of a GGUF model on the hub. Return None if `model` names anything else."""
    tagged = _split_tag(model)
    if tagged is None or not _is_hub_name(tagged[0]):
        return None
    _check_revision(revision, Path(tagged[0]))
    return peek_gguf(*tagged, revision)


def find_engine(model: object) -> EngineFolder | None:
    """Return the built engine that `model` names, or None if it names anything else."""
    path = _as_path(model)
    if path is None or not os.path.isdir(path):
        return None
    return read_engine(path)


def find_onnx(
    source: str | os.PathLike[str], *, revision: str | None = None, check_config: ConfigCheck | None = None
) -> Path | None:
    """Return the folder of a model that has an ONNX graph and no checkpoint, or None. The rest is as `find_model`."""
    path = _as_path(source)
    if path is None:
        return None
    _check_revision(revision, path)
    if os.path.isdir(path):
        present = [name for name in (SINGLE, INDEX, *GRAPHS) if (path / name).exists()]
        return path if has_only_onnx(present) else None
    if not _is_hub_name(source):
        return None
    return fetch_onnx(source, revision, check_config)


def find_files(source: object, kind: str, patterns: Sequence[str], *, revision: str | None = None) -> Path:
    """Return the folder of an adapter or a drafter, with a file for each pattern. Errors call it `kind`."""
    folder = _as_path(source)
    if folder is None:
        raise InvalidInputError(f"the {kind} must be a hub name or a folder, not {source!r:.40}")
    _check_revision(revision, folder)
    if os.path.isdir(folder):
        require_files(f"the {kind} {folder}", os.listdir(folder), patterns)
        return folder
    if os.path.isfile(folder):
        raise InvalidInputError(f"{folder} is a file: give the {kind}'s folder")
    if not _is_hub_name(source):
        raise InvalidInputError(f"there is no {kind} folder {folder}")
    snapshot = cached_snapshot(source, revision)
    if snapshot and all(any(snapshot.glob(pattern)) for pattern in patterns):
        return snapshot
    repository = Repository(source, revision, subfolders=False)
    require_files(f"the {kind} {source}", repository.files, patterns)
    repository.download(patterns)
    return repository.folder


def find_commit(model: str, revision: str | None) -> str | None:
    """Return the commit of a hub model without downloading its weights, or None if `model` is no hub name."""
    _check_revision(revision, Path(os.path.expanduser(model)))
    if (tagged := _split_tag(model)) and _is_hub_name(tagged[0]):
        cached = cached_gguf(*tagged, revision)
        return commit_of(cached) if cached else Repository(tagged[0], revision).commit
    if not _is_hub_name(model):
        return None
    return commit_of(find_files(model, "model", ["config.json"], revision=revision))


def log_commit(model: str | os.PathLike[str], commit: str | None) -> None:
    """Log the commit that a model's files come from, if it has one."""
    if commit:
        commit_log.info("%s is at commit %s", model, commit)


def _model_in(folder: Path) -> Path:
    """Return a local folder if it is a checkpoint or an engine, and else its one GGUF model."""
    names = os.listdir(folder)
    if "config.json" not in names:  # `hf download` keeps a repository's folder for each quantisation.
        names += list_ggufs(folder)
    models = list_models(names)
    if len(models) == 1 and not has_safetensors(names):
        parts = all_parts(models[0])
        require_parts(str(folder), parts, names)
        return folder / parts[0]
    check_weight_format(str(folder), names)
    return folder


def _model_file(path: Path) -> Path:
    """Return a local file if it is GGUF, by its name or else by its content: Ollama names a file by its hash."""
    if not os.path.isfile(path):
        raise InvalidInputError(f"{path} is neither a folder nor a regular file")
    if is_gguf(path.name) or has_signature(path):
        return path
    check_weight_format(str(path), [path.name])
    raise InvalidInputError(
        f"{path} is a file that is not GGUF: give the folder that holds config.json and the weights"
    )


def _split_tag(source: object) -> tuple[str, str] | None:
    """Split `OWNER:TAG`, in which the owner is a hub name or a local folder, and the tag names a GGUF model in it."""
    if not isinstance(source, str) or os.path.exists(os.path.expanduser(source)):
        return None
    owner, _, tag = source.rpartition(":")
    is_owner = _is_hub_name(owner) or os.path.isdir(os.path.expanduser(owner))
    return (owner, tag) if is_owner and _TAG.fullmatch(tag) else None


def _as_path(source: object) -> Path | None:
    if isinstance(source, str | os.PathLike) and str(source):
        return Path(os.path.expanduser(source))
    return None


def _is_hub_name(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)) and not os.path.exists(source)


def _check_revision(revision: object, source: Path) -> None:
    """Refuse a revision for a local model, and one that is not safe as a part of a URL and of a path in the cache."""
    if revision is None:
        return
    if (
        not isinstance(revision, str)
        or len(revision) > _MAX_REVISION_LENGTH
        or not _REVISION.fullmatch(revision)
        or ".." in revision
    ):
        raise InvalidInputError(
            f"revision must be a branch, a tag or a commit, such as main, v1.0 or refs/pr/3, not {revision!r:.60}"
        )
    if os.path.exists(source):
        kind = "folder" if os.path.isdir(source) else "file"
        raise InvalidInputError(
            f"revision {revision!r} is for a model on the hub, but {source} is a local {kind}: leave the revision out"
        )
