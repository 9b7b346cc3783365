"""Puts a finished folder in an engine's place, so that a kill or a full disk leaves the old folder or none."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.checkpoints.checksums import checksum
from tokenplane_engine.checkpoints.engine_folder import DRAFT, EngineFolder, holds_tensors, read_engine

_LEFT_BY_DESKTOPS = (".DS_Store", "Thumbs.db", "desktop.ini")


@contextlib.contextmanager
def workspace(engine: Path) -> Iterator[Path]:
    """Yield an empty folder beside `engine`, locked for one build. What a killed build left there is cleared."""
    import filelock  # It is slow to import, and only a build needs it.

    root = engine.with_name(f".{engine.name}.building")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root / "lock", timeout=0):
            try:
                shutil.rmtree(root / "work", ignore_errors=True)
                (root / "work").mkdir()
                yield root / "work"
            finally:
                shutil.rmtree(root / "work", ignore_errors=True)
                with contextlib.suppress(OSError):
                    (root / "lock").unlink()
                    root.rmdir()
    except filelock.Timeout:
        raise TokenplaneError(f"another build is writing {engine}: wait for it") from None
    except OSError as error:
        raise TokenplaneError(f"cannot build {engine}: {error.strerror or error}. It is as it was") from error


def check_replaceable(target: Path, new: Path) -> None:
    """Refuse to put the folder `new` in the place of `target`, if something of the user's would be lost.

    The name must be free, an empty folder, or an engine in which no file was added or edited.
    """
    engine = check_no_additions(target)
    if engine is None:
        return
    for name, built in engine.files.items():
        path = target / name
        if holds_tensors(name) or not path.exists():  # Building again is the remedy for damaged tensors.
            continue
        found = checksum(path)
        if found == built or ((new / name).is_file() and found == checksum(new / name)):
            continue
        cause = "was edited" if built else "may have been edited"
        raise InvalidInputError(f"{path} {cause}, and would be lost: move it away, or name a new folder")
    check_replaceable(target / DRAFT, new / DRAFT)


def check_no_additions(target: Path) -> EngineFolder | None:
    """Refuse a `target` that holds anything but an engine's own files. Returns that engine, if there is one."""
    if not target.exists():
        return None
    if not target.is_dir():
        raise InvalidInputError(f"{target} is a file: name a new folder for the engine")
    if all(path.name in _LEFT_BY_DESKTOPS for path in target.iterdir()):
        return None
    engine = read_engine(target)
    if engine is None:
        raise InvalidInputError(f"{target} is not an engine, so it is not overwritten: name a new folder")
    own = {"config.json", *engine.files}
    for path in target.rglob("*"):
        name = path.relative_to(target)
        is_own = path.is_dir() or name.parts[0] == DRAFT or name.as_posix() in own
        if path.is_symlink() or not (is_own or name.name in _LEFT_BY_DESKTOPS):
            raise InvalidInputError(
                f"{path} is not part of the engine, and would be lost: move it, or name a new folder"
            )
    return engine


def place(finished: Path, target: Path) -> None:
    """Move `finished`, which is in a workspace, to `target`. The old folder goes into that workspace."""
    for path in (*finished.rglob("*"), finished):
        _sync(path)
    check_replaceable(target, finished)
    old = finished.with_name("old")
    try:
        if target.exists():
            target.rename(old)
        finished.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    """Make a file, or a folder's list of names, reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
