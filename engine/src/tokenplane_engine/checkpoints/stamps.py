"""Tells that a file has changed, without reading it."""

from pathlib import Path
from typing import NamedTuple

from tokenplane import InvalidInputError


class Stamp(NamedTuple):
    """What the file system says of a file. If the file is written or replaced, its stamp differs."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """Unlike `modified_ns`, no program can set it back."""


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
