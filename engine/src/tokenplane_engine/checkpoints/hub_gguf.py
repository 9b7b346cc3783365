"""Brings one GGUF model of a hub repository into the cache, and none of the repository's other files."""

from collections.abc import Callable
from pathlib import Path

from tokenplane_engine.checkpoints.gguf import GgufFile, read_gguf
from tokenplane_engine.checkpoints.gguf.header import Header, parse_header
from tokenplane_engine.checkpoints.gguf.names import all_parts, choose_model, matching_models
from tokenplane_engine.checkpoints.gguf.reader import join_parts
from tokenplane_engine.checkpoints.hub import Repository
from tokenplane_engine.checkpoints.hub_cache import cached_snapshot
from tokenplane_engine.checkpoints.layout import list_ggufs
from tokenplane_engine.checkpoints.stamps import Stamp

GgufCheck = Callable[[GgufFile], object]
"""Gets a model of which only the headers are known, and raises if it cannot be run."""


def fetch_gguf(name: str, tag: str, revision: str | None, check: GgufCheck | None) -> Path:
    """Return the model's first file in the cache, after downloading whatever parts it lacks."""
    if cached := cached_gguf(name, tag, revision):
        return cached
    repository = Repository(name, revision)
    parts = choose_model(name, repository.files, tag)
    if check:
        check(_read_headers(repository, parts[0]))
    repository.download(parts)
    return repository.folder / parts[0]


def peek_gguf(name: str, tag: str, revision: str | None) -> GgufFile:
    """Read the model's headers from the cache, or else from the hub, with no download. Then its tensors cannot load."""
    if cached := cached_gguf(name, tag, revision):
        return read_gguf(cached)
    repository = Repository(name, revision)
    return _read_headers(repository, choose_model(name, repository.files, tag)[0])


def cached_gguf(name: str, tag: str, revision: str | None) -> Path | None:
    """Return the model's first file, if the cache holds all of its parts."""
    snapshot = cached_snapshot(name, revision)
    if snapshot is None:
        return None
    present = list_ggufs(snapshot)
    models = matching_models(present, tag)
    is_complete = len(models) == 1 and set(all_parts(models[0])) <= set(present)
    return snapshot / models[0] if is_complete else None


def _read_headers(repository: Repository, first: str) -> GgufFile:
    """Read each part's header from the hub. The parts have the paths that they would have in the cache."""

    def read(path: Path) -> Header:
        with repository.stream(path.relative_to(repository.folder).as_posix()) as (file, size):
            return parse_header(file, path, Stamp(inode=0, size=size, modified_ns=0, changed_ns=0))

    return join_parts(read(repository.folder / first), read)
