"""Looks for all that a chip needs, without importing ttnn, whose own search would claim every card."""

import importlib.util
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tokenplane import Probe
from tokenplane_ttnn.sdk import SFPI_VERSION, TIMEOUT_VARIABLE, VERSION

DEVICE_NODES = Path("/dev/tenstorrent")
SYSTEM_COMPILER = Path("/opt/tenstorrent/sfpi")
_PYTHONS = ((3, 10), (3, 12))
_COMPILER_PROGRAM = "compiler/bin/riscv-tt-elf-g++"
_COMPILER_SECONDS = 30


def ran_on() -> str:
    """What ttnn's own variables make it open."""
    if os.environ.get("TT_METAL_SIMULATOR"):
        return "emulator"
    return "mock" if os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH") else "hardware"


def installed_version() -> str | None:
    """None for a ttnn that is only on the path, as in a build of tt-metal."""
    try:
        return metadata.version("ttnn")
    except metadata.PackageNotFoundError:
        return None


def probe() -> Probe:
    spec = importlib.util.find_spec("ttnn")
    if spec is None or spec.origin is None:
        return Probe(devices=0, reason=_why_no_ttnn())
    if (version := installed_version()) not in (VERSION, None):
        reason = f"ttnn {version} is installed, and this plugin is written for {VERSION}: pip install ttnn=={VERSION}"
        return Probe(devices=0, reason=reason)
    cards = sum(node.name.isdecimal() for node in DEVICE_NODES.glob("*")) if ran_on() == "hardware" else 1
    if not cards:
        reason = f"there is no card in {DEVICE_NODES}: fit one and load the tt-kmd driver, or use another backend"
        return Probe(devices=0, reason=reason)
    root = Path(os.environ.get("TT_METAL_RUNTIME_ROOT") or Path(spec.origin).parent)
    # A build of tt-metal brings its own compiler, and the mock runs no kernel.
    if version and ran_on() != "mock" and (fault := _compiler_fault(root)):
        return Probe(devices=0, reason=f"{fault}: install Tenstorrent's sfpi {SFPI_VERSION}")
    timeout = os.environ.get(TIMEOUT_VARIABLE, "0")
    if not re.fullmatch(r"\d+\.?\d*", timeout):
        reason = f"{TIMEOUT_VARIABLE} is {timeout!r}: set it to a number of seconds, or to 0 to wait forever"
        return Probe(devices=0, reason=reason)
    return Probe(devices=cards)


def _compiler_fault(root: Path) -> str | None:
    """What is wrong with the compiler that ttnn would use. It prefers one in its own folder to the system's."""
    programs = (folder / _COMPILER_PROGRAM for folder in (root / "runtime/sfpi", SYSTEM_COMPILER))
    program = next((program for program in programs if program.exists()), None)
    if program is None:
        return f"ttnn's kernel compiler is not in {SYSTEM_COMPILER}"
    try:
        banner = subprocess.check_output(
            [program, "--version"], stderr=subprocess.STDOUT, text=True, errors="replace", timeout=_COMPILER_SECONDS
        )
    except (OSError, subprocess.SubprocessError) as error:
        return f"ttnn's kernel compiler does not run ({error})"
    found = re.search(r"sfpi[\w-]*:(\d+\.\d+\.\d+)", banner)  # As in "(tenstorrent/sfpi:7.89.0[1050]) 15.1.0".
    if found is None:
        return f"{program} does not say which release of sfpi it is"
    if found[1] != SFPI_VERSION:
        return f"{program} is sfpi {found[1]}, and ttnn {VERSION} needs another"
    return None


def _why_no_ttnn() -> str:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"ttnn needs Linux on x86_64, and this is {platform.system()} on {platform.machine()}"
    major, minor = sys.version_info[:2]
    if (major, minor) not in _PYTHONS:
        return (
            f"ttnn is built for Python 3.10 and 3.12, and this is {major}.{minor}: "
            "install tokenplane[ttnn] in an environment of one of those"
        )
    return f"ttnn is not installed: pip install ttnn=={VERSION}"
