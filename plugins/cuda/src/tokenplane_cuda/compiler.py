"""Compiles the kernels in `kernels/` to cubins with NVRTC. It needs no driver."""

import functools
import hashlib
from collections.abc import Mapping
from importlib import metadata, resources
from typing import Any, NamedTuple

from cuda.bindings import nvrtc as _bindings  # type: ignore[import-not-found, import-untyped, attr-defined, unused-ignore]

import tokenplane as tp

_nvrtc: Any = _bindings

# Line information costs no speed, and lets compute-sanitizer and profilers name a source line.
_OPTIONS = ("--std=c++17", "--generate-line-info", "--no-cache", "--ptxas-options=-v")


class Unit(NamedTuple):
    """One source file with its macros set."""

    file: str
    macros: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def of(cls, file: str, **macros: int | str) -> "Unit":
        return cls(file, tuple(macros.items()))

    @property
    def uses_wgmma(self) -> bool:
        """Such a unit is compiled for sm_90a, whose cubins run on compute capability 9.0 and on no later card."""
        return "wgmma" in self.file

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.macros)])


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    """Registers and spills, for each kernel."""


@functools.cache
def sources() -> Mapping[str, bytes]:
    files = sorted((resources.files("tokenplane_cuda") / "kernels").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_bytes() for file in files if file.name.endswith((".cu", ".cuh"))}


@functools.cache
def toolchain() -> str:
    """NVRTC's version. It reports only two parts itself, so the package's is added if it came from one."""
    version = "NVRTC {}.{}".format(*_call("nvrtcVersion"))
    try:
        return f"{version} ({metadata.version('nvidia-cuda-nvrtc')})"
    except metadata.PackageNotFoundError:
        return version


def target_for(capability: int) -> int:
    """The newest architecture whose cubins a card runs: of the same major version, and no later minor one."""
    known: list[int] = _call("nvrtcGetSupportedArchs")[0]
    fitting = [target for target in known if target // 10 == capability // 10 and target <= capability]
    if not fitting:
        raise tp.UnsupportedError(f"{toolchain()} cannot compile for sm_{capability}: upgrade tokenplane-cuda")
    return max(fitting)


def fingerprint(unit: Unit, target: int) -> str:
    """Changes with anything that could change the cubin."""
    return hashlib.sha256(repr((unit, target, toolchain(), _OPTIONS, dict(sources()))).encode()).hexdigest()


def compile_unit(unit: Unit, target: int, files: Mapping[str, bytes] | None = None) -> Compiled:
    """`files` takes the place of the plugin's own sources."""
    files = files or sources()
    headers = {name.encode(): text for name, text in files.items() if name.endswith(".cuh")}
    architecture = f"sm_{target}a" if unit.uses_wgmma else f"sm_{target}"
    options = [*_OPTIONS, f"--gpu-architecture={architecture}", *(f"-D{name}={value}" for name, value in unit.macros)]
    (program,) = _call(
        "nvrtcCreateProgram", files[unit.file], unit.file.encode(), len(headers), list(headers.values()), list(headers)
    )
    try:
        (status,) = _nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise tp.PluginError(f"nvrtcCompileProgram failed with {status.name} on {unit}, for {architecture}:\n{log}")
        return Compiled(_fetch(program, "CUBIN"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: Any, what: str) -> bytes:
    data = bytearray(_call(f"nvrtcGet{what}Size", program)[0])
    _call(f"nvrtcGet{what}", program, data)
    return bytes(data)


def _call(name: str, *arguments: Any) -> list[Any]:
    try:
        status, *results = getattr(_nvrtc, name)(*arguments)
    except (RuntimeError, OSError) as error:
        raise tp.UnsupportedError(f"NVRTC cannot be loaded: install nvidia-cuda-nvrtc ({error})") from error
    if status:
        raise tp.PluginError(f"{name} failed with {status.name}")
    return list(results)
