"""Brings a hub model into the cache: the small files first, and the weights once its configuration is accepted."""

import logging
from collections.abc import Callable
from pathlib import Path

from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.checkpoints.downloads import first_line
from tokenplane_engine.checkpoints.hub import Repository
from tokenplane_engine.checkpoints.hub_cache import cached_snapshot, unknown_files
from tokenplane_engine.checkpoints.layout import GRAPHS, PICTURE_FILES, TEXT_FILES, check_weight_format, has_only_onnx
from tokenplane_engine.checkpoints.safetensors_reader import AWQ_CONFIG, GPTQ_CONFIG, INDEX, weight_files
from tokenplane_engine.checkpoints.sentence_transformers import MODEL_CONFIG, MODULES, TRANSFORMER_CONFIG, module_files
from tokenplane_engine.files import read_json

ConfigCheck = Callable[[Path], object]
"""Gets a folder that holds `config.json`, and raises if the model cannot be run."""

_OPTIONAL_FILES = (*TEXT_FILES, *PICTURE_FILES, "vocab_map.safetensors")
_SMALL_FILES = ("config.json", *_OPTIONAL_FILES, INDEX, GPTQ_CONFIG, AWQ_CONFIG, MODULES)
_OTHER_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
"""These are read only if there is no `tokenizer.json`."""

log = logging.getLogger("tokenplane")


def fetch_checkpoint(
    name: str, revision: str | None, check_config: ConfigCheck | None, *, with_weights: bool = True
) -> Path:
    """Return the folder of a checkpoint in the cache, after downloading whatever it lacks."""
    snapshot = _cached_checkpoint(name, revision)
    if snapshot is None:
        return _download_checkpoint(name, revision, check_config, with_weights)
    if _unknown_text_files(snapshot):
        _complete_text_files(name, revision, snapshot)
    return snapshot


def fetch_onnx(name: str, revision: str | None, check_config: ConfigCheck | None) -> Path | None:
    """Download a repository that has an ONNX graph and no checkpoint. Return None for any other."""
    if _cached_checkpoint(name, revision):
        return None
    repository = Repository(name, revision)
    if not has_only_onnx(repository.files):
        return None
    repository.download(_SMALL_FILES)
    if check_config and "config.json" in repository.files:
        check_config(repository.folder)
    graphs_and_their_data = [f"{graph}*" for graph in GRAPHS]
    repository.download([*graphs_and_their_data, "embedding.safetensors", "genai_config.json"])
    return repository.folder


def fetch_pooling_files(name: str, revision: str | None, snapshot: Path) -> None:
    """Download the files that say how a model pools. A copy that transformers has cached lacks them."""
    configs = [MODULES, TRANSFORMER_CONFIG, MODEL_CONFIG]
    if not unknown_files(snapshot, [*configs, *module_files(snapshot)]):
        return
    try:
        repository = Repository(name, revision)
    except TokenplaneError as error:
        raise TokenplaneError(
            f"the cached copy of {name} may lack the files that say how it pools, and the hub gave no answer "
            f"({first_line(error.__cause__ or error)}): load it once with the hub in reach, "
            f"or name the folder {snapshot} to run it as it is"
        ) from error
    repository.pin(snapshot.name)
    repository.download(configs)
    repository.download(module_files(snapshot))


def _cached_checkpoint(name: str, revision: str | None) -> Path | None:
    """Return the revision's snapshot, if it holds the configuration and all the weights."""
    snapshot = cached_snapshot(name, revision)
    if snapshot is None:
        return None
    try:
        is_complete = all(path.exists() for path in (snapshot / "config.json", *weight_files(snapshot)))
    except (OSError, TokenplaneError):
        return None
    return snapshot if is_complete else None


def _download_checkpoint(name: str, revision: str | None, check_config: ConfigCheck | None, with_weights: bool) -> Path:
    repository = Repository(name, revision)
    check_weight_format(name, repository.files)
    if "config.json" not in repository.files:
        raise InvalidInputError(f"{name} has no config.json, so it is not a transformers model")
    repository.download(_SMALL_FILES)
    if check_config:
        check_config(repository.folder)
    if with_weights:
        repository.download([path.name for path in weight_files(repository.folder)])
    return repository.folder


def _complete_text_files(name: str, revision: str | None, snapshot: Path) -> None:
    """Download the text files that a cached checkpoint lacks, from its own commit."""
    try:
        repository = Repository(name, revision)
        repository.pin(snapshot.name)
        repository.download(_OPTIONAL_FILES)
    except TokenplaneError as error:
        _accept_incomplete(name, snapshot, error)


def _accept_incomplete(name: str, snapshot: Path, error: TokenplaneError) -> None:
    """Go on without the hub, with a warning, unless a file that nearly every model has is unknown."""
    unknown = _unknown_text_files(snapshot)
    essential = ["generation_config.json"]
    if any((snapshot / file).exists() for file in ("tokenizer.json", *_OTHER_VOCABULARIES)):
        essential.append("tokenizer_config.json")
    lacking = [file for file in essential if file in unknown]
    if lacking:
        raise TokenplaneError(
            f"the cached copy of {name} lacks {' and '.join(lacking)}, and the hub gave no answer "
            f"({first_line(error.__cause__ or error)}): load it once with the hub in reach, "
            f"or name the folder {snapshot} to run it as it is"
        ) from error
    if unknown:
        log.warning("the hub gave no answer, so %s is taken to have no %s", name, ", ".join(unknown))


def _unknown_text_files(snapshot: Path) -> list[str]:
    """Return the files that would be read if the repository had them, and about which the cache knows nothing."""
    wanted = [name for name in TEXT_FILES if "*" not in name]
    if (snapshot / "tokenizer.json").exists():
        wanted = [name for name in wanted if name not in _OTHER_VOCABULARIES]
    if "vision_config" in read_json(snapshot / "config.json"):
        wanted += PICTURE_FILES
    unknown = unknown_files(snapshot, wanted)
    # transformers' tokenizers never ask for this file. It only stands in for a template that is nowhere else.
    if "chat_template.json" in unknown and _has_template(snapshot):
        unknown.remove("chat_template.json")
    return unknown


def _has_template(folder: Path) -> bool:
    if (folder / "chat_template.jinja").exists():
        return True
    return "chat_template" in read_json(folder / "tokenizer_config.json", optional=True)
