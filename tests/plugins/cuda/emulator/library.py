"""Builds the native part as libcuda.so.1, and loads it, so that whoever asks for the driver gets it."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path

BUILD = Path(__file__).resolve().parents[4] / "build" / "cuda"
_SOURCES = Path(__file__).with_name("machine")
_NAME = "libcuda.so.1"
_FLAGS = ("-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-Wall")
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "machine_opcode": (c_void_p, [c_char_p]),
    "machine_map": (None, [c_uint64, c_uint64]),
    "machine_unmap": (None, [c_uint64, c_uint64]),
    "machine_load": (c_void_p, [c_char_p, c_int, c_char_p, c_int, c_int, c_char_p, c_int, c_char_p, c_int]),
    "machine_unload": (None, [c_void_p]),
    "machine_run": (c_char_p, [c_void_p, c_void_p, c_uint64, c_uint32, c_uint32, c_char_p, c_uint64, c_int, c_void_p]),
}


class DriverAlreadyLoaded(RuntimeError):
    """A process has one libcuda.so.1, and this one has a real driver."""


@functools.cache
def load() -> ctypes.PyDLL:
    """Its calls hold the interpreter's lock, since the machine is not thread-safe."""
    try:
        ctypes.CDLL(_NAME, os.RTLD_NOLOAD)
    except OSError:
        library = ctypes.PyDLL(str(_build()))
    else:
        raise DriverAlreadyLoaded("a real CUDA driver is loaded already: run the emulator in a process of its own")
    for name, (result, parameters) in _SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, parameters
    return library


def _build() -> Path:
    files = sorted(_SOURCES.iterdir())
    recipe = repr((_FLAGS, _processor(), [file.read_bytes() for file in files]))
    built = BUILD / f"emulator-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not built.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            # As one unit, so that the standard headers are read once.
            unit = "".join(f'#include "{file.name}"\n' for file in files if file.suffix == ".cpp")
            command = [os.environ.get("CXX", "c++"), *_FLAGS, "-shared", "-fPIC", f"-Wl,-soname,{_NAME},-Bsymbolic"]
            command += ["-fno-semantic-interposition", f"-I{_SOURCES}", "-x", "c++", "-", "-o", f"{folder}/{_NAME}"]
            subprocess.run(command, input=unit, text=True, check=True)
            Path(folder, _NAME).replace(built)
    return built


def _processor() -> str:
    """What -march=native depends on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.machine())
