"""Builds and loads `driver.cpp`, which then is this process's CUDA driver."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from ctypes import c_int64, c_size_t, c_void_p
from pathlib import Path

from tokenplane import Array

_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = ("-std=c++17", "-O2", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic")
_OBSERVER = ctypes.CFUNCTYPE(None, c_int64)


class Step(ctypes.Structure):
    """The clocks, in nanoseconds, and the bytes copied so far, when a step was submitted."""

    _fields_ = [(name, c_int64) for name in ("wall_time", "thread_time", "device_start", "uploaded", "downloaded")]


def build(folder: Path) -> Path:
    """Compile the library into `folder`, unless it is there already."""
    digest = hashlib.sha256(repr((_FLAGS, _SOURCE.read_bytes())).encode()).hexdigest()
    library = folder / f"host-driver-{digest[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            subprocess.run([os.environ.get("CXX", "c++"), *_FLAGS, _SOURCE, "-o", f"{partial}/library"], check=True)
            Path(partial, "library").replace(library)
    return library


class Driver:
    """It must be made before anything else loads a driver."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.bench_set_results.argtypes = [c_void_p, c_size_t, c_size_t, c_void_p, c_size_t]
        self._library.bench_set_embeddings.argtypes = [c_void_p]
        self._library.bench_start.argtypes = [c_int64, _OBSERVER]
        self._library.bench_steps.restype = c_size_t
        self._observer = _OBSERVER()

    def set_results(self, address: int, size: int, row_bytes: int, pool: Array) -> None:
        """Make copies from a buffer give rows of `pool`, which the caller keeps alive."""
        self._library.bench_set_results(address, size, row_bytes, pool.ctypes.data, pool.nbytes)

    def set_embeddings(self, address: int) -> None:
        """A launch that looks tokens up in this table starts a step, as a graph does."""
        self._library.bench_set_embeddings(address)

    def start(self, device_ms: float, on_step: Callable[[int], None] | None = None) -> None:
        """Forget the steps so far. Each later one takes the device `device_ms`, and calls `on_step` with its number."""
        self._observer = _OBSERVER(on_step) if on_step else _OBSERVER()
        self._library.bench_start(round(device_ms * 1e6), self._observer)

    def steps(self) -> list[Step]:
        """The steps since `start`. The engine must be idle."""
        first = ctypes.POINTER(Step)()
        count = self._library.bench_steps(ctypes.byref(first))
        return [Step.from_buffer_copy(step) for step in first[:count]]
