"""Tells that a file has changed, without reading it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def read_unchanged(path: Path, file_stamp: Stamp, offset: int, count: int) -> NDArray[np.uint8]:
    """Read `count` bytes at `offset`, from a file that must still have `file_stamp`. The file is never mapped."""
    data = np.empty(count, np.uint8)
    read_into(path, file_stamp, offset, data)
    return data


def read_into(path: Path, file_stamp: Stamp, offset: int, data: NDArray[np.uint8]) -> None:
    """Fill `data` as `read_unchanged` would."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            read = file.readinto(data.data)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    if read < len(data) or stamp(path) != file_stamp:
        raise InvalidInputError(
            f"{path} was truncated or changed while it was being loaded: try again once it is whole"
        )
