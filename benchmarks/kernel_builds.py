"""Builds the cpu backend's libraries on x86-64 Linux, with GCC or Clang, for x86-64 or for Arm."""

import subprocess
import sys
from pathlib import Path

PLUGIN = Path(__file__).parent.parent / "plugins/cpu"

_FOR_ARM = ("CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64")
TOOLCHAINS = {
    "gcc": ("CMAKE_CXX_COMPILER=g++",),
    "clang": ("CMAKE_CXX_COMPILER=clang++",),
    "gcc-arm": (*_FOR_ARM, "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"),
    "clang-arm": (*_FOR_ARM, "CMAKE_CXX_COMPILER=clang++", "CMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu"),
}
"""CMake's definitions for each."""


def build_kernels(target: Path, *definitions: str) -> Path:
    """Installs the plugin in `target`, as a user's pip does but with its symbols, and returns the package's folder."""
    settings = ["install.strip=false", *(f"cmake.define.{definition}" for definition in definitions)]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", "--target", str(target)]
    subprocess.run([*command, str(PLUGIN), *(f"--config-settings={setting}" for setting in settings)], check=True)
    return target / "tokenplane_cpu"
