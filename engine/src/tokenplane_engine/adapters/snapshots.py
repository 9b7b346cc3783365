"""Makes private copies of adapters, which outlast both a change to their folders and an eviction from the cache."""

import os
import tempfile
import threading
import weakref
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, TokenplaneError
from tokenplane_engine.adapters.adapter import Adapter


class SnapshotFile:
    """Stores copies of adapters in a temporary file, which closes when its last snapshot is dropped.

    The file has no name, so a killed process leaves nothing behind.
    """

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _cannot_copy(error) from error
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def snapshot(self, adapter: Adapter, name: str, dtype: str) -> Adapter:
        """Copy an adapter here, under a new name. One that a cache of `dtype` could not hold is refused."""
        copies: dict[str, _CopiedMatrix] = {}
        modules = []
        for weights in adapter.modules:
            for matrix in (weights.a, weights.b):
                if matrix.name not in copies:  # The parts of a projection share their matrices.
                    copies[matrix.name] = self._append(matrix.name, adapter.read(matrix, dtype))
            modules.append(weights._replace(a=copies[weights.a.name], b=copies[weights.b.name]))
        if adapter.save:
            adapter.save.check_unchanged()
        return attrs.evolve(adapter, name=name, save=None, modules=tuple(modules))

    def read(self, offset: int, count: int) -> bytes:
        """Return `count` bytes from `offset`. Any thread may call it."""
        try:
            with self._lock:
                self._file.seek(offset)
                return self._file.read(count)
        except OSError as error:
            raise TokenplaneError(f"cannot read an adapter from its temporary file: {error.strerror}") from error

    def _append(self, name: str, values: Array) -> "_CopiedMatrix":
        rest = memoryview(values.tobytes())
        try:
            with self._lock:
                offset = self._file.seek(0, os.SEEK_END)
                while rest:
                    rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise _cannot_copy(error) from error
        return _CopiedMatrix(name, self, offset, values.nbytes, values.shape, values.dtype)


@attrs.frozen
class _CopiedMatrix:
    name: str
    file: SnapshotFile
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def load(self) -> Array:
        return np.frombuffer(self.file.read(self.offset, self.nbytes), self.dtype).reshape(self.shape)


def _cannot_copy(error: OSError) -> TokenplaneError:
    return TokenplaneError(f"cannot copy an adapter to a temporary file ({error.strerror}): set TMPDIR")
