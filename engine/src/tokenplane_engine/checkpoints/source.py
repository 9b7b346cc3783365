"""Finds a model's folder, downloading it only once its configuration is known to be one that we run."""

import contextlib
import fnmatch
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.building.onnx import GRAPHS
from tokenplane_engine.checkpoints.engine_folder import EngineFolder, read_engine
from tokenplane_engine.checkpoints.hub import Repository, cached_snapshot, cause_of, unknown_files
from tokenplane_engine.checkpoints.safetensors_reader import INDEX, SINGLE, weight_files
from tokenplane_engine.files import read_json
from tokenplane_engine.models.config import read_config

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PICKLES = (".bin", ".pt", ".pth")
TEXT_FILES = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
"""What a model has beside its configuration and its weights."""
_SMALL_FILES = ["config.json", *TEXT_FILES, INDEX, "vocab_map.safetensors"]
_OTHER_VOCABULARIES = ("vocab.json", "merges.txt", "tokenizer.model")
"""They are read only in place of `tokenizer.json`."""

log = logging.getLogger("tokenplane")


def find_model(model: str | os.PathLike[str]) -> Path:
    """The folder of a local model, or of a hub model in the cache. A complete cached copy needs no network."""
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise InvalidInputError(f"model must be a hub name or a folder, not {model!r}")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        _check_format(str(path), os.listdir(path))
        return path
    if os.path.isfile(path) or path.suffix == ".gguf":
        _check_format(str(path), [path.name])
        raise InvalidInputError(f"{path} is a file: give the folder that holds config.json and the weights")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise InvalidInputError(f"there is no model folder {path}")
    cached = _cached(model)
    if cached is None:
        return _download(model)
    if _unknown_text_files(cached):
        _complete(model, cached)
    return cached


def find_engine(model: object) -> EngineFolder | None:
    """None if `model` is anything but a built engine's folder."""
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(path := os.path.expanduser(model))
    return read_engine(Path(path)) if is_folder else None


def find_onnx(source: str | os.PathLike[str]) -> Path | None:
    """The folder of a model that has an ONNX graph and no checkpoint, or None."""
    if not isinstance(source, str | os.PathLike) or not str(source):
        return None
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return path if _only_onnx([name for name in (SINGLE, INDEX, *GRAPHS) if (path / name).exists()]) else None
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or os.path.exists(path) or _cached(source):
        return None
    repository = Repository(source)
    if not _only_onnx(repository.files):
        return None
    repository.download(_SMALL_FILES)
    if "config.json" in repository.files:
        read_config(repository.folder)
    repository.download([*(f"{graph}*" for graph in GRAPHS), "embedding.safetensors", "genai_config.json"])
    return repository.folder


def _only_onnx(names: list[str]) -> bool:
    return SINGLE not in names and INDEX not in names and any(graph in names for graph in GRAPHS)


def find_files(source: object, kind: str, patterns: Sequence[str]) -> Path:
    """The folder of an adapter or a drafter, with a file for each pattern. A cached copy needs no network."""
    if not isinstance(source, str | os.PathLike) or not str(source):
        raise InvalidInputError(f"the {kind} must be a hub name or a folder, not {source!r:.40}")
    folder = Path(os.path.expanduser(source))
    if os.path.isdir(folder):
        _require_files(f"the {kind} {folder}", os.listdir(folder), patterns)
        return folder
    if os.path.isfile(folder):
        raise InvalidInputError(f"{folder} is a file: give the {kind}'s folder")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise InvalidInputError(f"there is no {kind} folder {folder}")
    if (cached := cached_snapshot(source)) and all(any(cached.glob(pattern)) for pattern in patterns):
        return cached
    repository = Repository(source, subfolders=False)
    _require_files(f"the {kind} {source}", repository.files, patterns)
    repository.download(patterns)
    return repository.folder


def _require_files(what: str, names: list[str], patterns: Sequence[str]) -> None:
    for pattern in (pattern for pattern in patterns if not fnmatch.filter(names, pattern)):
        if pattern.endswith(".safetensors") and any(name.endswith(_PICKLES) for name in names):
            raise UnsupportedError(f"{what} holds pickled weights, which can run code: save them as {pattern}")
        raise InvalidInputError(f"{what} has no {pattern}")


def _check_format(model: str, names: Iterable[str]) -> None:
    """Refuse by name the kinds of file that stand where safetensors should."""
    listed = set(names)
    if SINGLE in listed or INDEX in listed:
        if "adapter_config.json" in listed:  # transformers would apply that adapter to the model.
            raise UnsupportedError(
                f"{model} holds adapter_config.json beside a whole model: move the adapter's files to a folder of "
                "their own, and give that as lora if the weights do not include it"
            )
        return
    if any(name.endswith(".onnx") for name in listed):
        raise UnsupportedError(f"{model} holds an ONNX graph: give `tokenplane build` its folder, and run that engine")
    for suffixes, kind in (
        ((".gguf",), "GGUF files"),
        (("adapter_config.json",), "a PEFT adapter, not a whole model"),
        (_PICKLES, "pickled weights, which can run code"),
    ):
        if any(name.endswith(suffixes) for name in listed):
            raise UnsupportedError(f"{model} holds {kind}: use a checkpoint with {SINGLE} or {INDEX}")


def _cached(name: str) -> Path | None:
    with contextlib.suppress(OSError, TokenplaneError):
        if (folder := cached_snapshot(name)) and all(
            path.exists() for path in (folder / "config.json", *weight_files(folder))
        ):
            return folder
    return None


def _unknown_text_files(snapshot: Path) -> list[str]:
    """The files that would be read if the repository had them, and about which the cache knows nothing."""
    wanted = [name for name in TEXT_FILES if "*" not in name]
    if (snapshot / "tokenizer.json").exists():
        wanted = [name for name in wanted if name not in _OTHER_VOCABULARIES]
    unknown = unknown_files(snapshot, wanted)
    # transformers' tokenizers never ask for this file. It only stands in for a template that is nowhere else.
    if "chat_template.json" in unknown and _has_template(snapshot):
        unknown.remove("chat_template.json")
    return unknown


def _has_template(folder: Path) -> bool:
    if (folder / "chat_template.jinja").exists():
        return True
    return "chat_template" in read_json(folder / "tokenizer_config.json", optional=True)


def _complete(name: str, snapshot: Path) -> None:
    """Fetch what a cached model lacks. Without the hub, refuse it if a file that nearly every model has is unknown."""
    try:
        Repository(name).complete(snapshot, [*TEXT_FILES, "vocab_map.safetensors"])
    except TokenplaneError as error:
        unknown = _unknown_text_files(snapshot)
        essential = ["generation_config.json"]
        if any((snapshot / file).exists() for file in ("tokenizer.json", *_OTHER_VOCABULARIES)):
            essential.append("tokenizer_config.json")
        if lacking := [file for file in essential if file in unknown]:
            raise TokenplaneError(
                f"the cached copy of {name} lacks {' and '.join(lacking)}, and the hub gave no answer "
                f"({cause_of(error.__cause__)}): load it once with the hub in reach, "
                f"or name the folder {snapshot} to run it as it is"
            ) from error
        if unknown:
            log.warning("the hub gave no answer, so %s is taken to have no %s", name, ", ".join(unknown))


def _download(name: str) -> Path:
    repository = Repository(name)
    _check_format(name, repository.files)
    if "config.json" not in repository.files:
        raise InvalidInputError(f"{name} has no config.json, so it is not a transformers model")
    repository.download(_SMALL_FILES)
    read_config(folder := repository.folder)
    repository.download([path.relative_to(folder).as_posix() for path in weight_files(folder)])
    return folder
