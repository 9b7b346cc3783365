"""An array that lies in a file as it does in memory, so that it can be read in parts, or into memory that is reused."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.stamps import Stamp, read_into


@attrs.frozen(kw_only=True)
class FileArray:
    """Calling it reads the whole array, so it can be a `Weight`'s `load`."""

    path: Path
    file_stamp: Stamp
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __call__(self) -> Array:
        return self.read(np.empty(self.nbytes, np.uint8))

    def read(self, room: Array) -> Array:
        """Read the array into the start of `room`, which is an array of bytes."""
        data = room[: self.nbytes]
        read_into(self.path, self.file_stamp, self.offset, data)
        return data.view(self.dtype).reshape(self.shape)

    def rows(self, rows: slice) -> "FileArray":
        """Return a run of its rows."""
        start, stop, _ = rows.indices(self.shape[0])
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return attrs.evolve(self, offset=offset, shape=(stop - start, *self.shape[1:]))


class ReusingReader:
    """Reads arrays of one size into the same memory, since the system would have to clear new pages for each."""

    def __init__(self) -> None:
        self._room: Array | None = None

    def read(self, load: Callable[[], Any]) -> Any:
        """Return the result of a `Weight`'s `load`. It is valid until the next call."""
        if not isinstance(load, FileArray):
            self._room = None
            return load()
        if self._room is None or len(self._room) != load.nbytes:
            self._room = np.empty(load.nbytes, np.uint8)
        return load.read(self._room)
