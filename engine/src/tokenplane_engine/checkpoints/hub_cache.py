"""Looks into the Hugging Face hub's cache, without the network.

The library's `try_to_load_from_cache` would do most of this, but importing it loads an HTTP stack. That adds 0.26 s
to the 0.75 s of imports in each cached start, where `huggingface_hub.constants` adds 0.002 s.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

DEFAULT_REVISION = "main"

_COMMIT = re.compile("[0-9a-f]{40}")


def snapshot_folder(name: str, commit: str) -> Path:
    """Return the folder in which the cache keeps the files of one commit."""
    return _repository_folder(name) / "snapshots" / commit


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the folder of a branch, tag or commit, or None if the cache has no file of it."""
    commit = revision or DEFAULT_REVISION
    try:
        if not _COMMIT.fullmatch(commit):
            commit = (_repository_folder(name) / "refs" / commit).read_text().strip()
        snapshot = snapshot_folder(name, commit)
        return snapshot if commit and snapshot.is_dir() else None
    except (OSError, UnicodeError):
        return None


def commit_of(path: Path) -> str | None:
    """Return the commit that a folder or a file is from, or None if it is not in a snapshot of the hub's cache."""
    for folder in (path, *path.parents):
        if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name):
            return folder.name
    return None


def unknown_files(snapshot: Path, files: Sequence[str]) -> list[str]:
    """Return those of `files` that a snapshot neither holds nor knows to be absent from the repository."""
    missing = [file for file in files if not (snapshot / file).exists() and not _absence_mark(snapshot, file).exists()]
    try:  # `hf download` leaves a list of all the commit's files.
        listed = json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"]
        return [file for file in missing if file in listed]
    except (OSError, ValueError, KeyError, TypeError):
        return missing


def record_absence(snapshot: Path, file: str) -> None:
    """Record that a commit lacks `file`. The library does so only for the hub's own 404, and not for a mirror's."""
    mark = _absence_mark(snapshot, file)
    with contextlib.suppress(OSError):  # With a read-only cache, the hub is asked again next time.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _absence_mark(snapshot: Path, file: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def _repository_folder(name: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
