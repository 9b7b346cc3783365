"""Looks for all that a chip needs, without importing ttnn, whose own search would claim every card."""

import importlib.util
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from tokenplane import Probe
from tokenplane_ttnn.sdk import VERSION

DEVICE_NODES = Path("/dev/tenstorrent")
SYSTEM_COMPILER = Path("/opt/tenstorrent/sfpi")
_PYTHONS = ((3, 10), (3, 12))
_SFPI_VERSION = "7.89.0"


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
    if version and not ((root / "runtime/sfpi").is_dir() or SYSTEM_COMPILER.is_dir()):
        reason = f"ttnn's kernel compiler is not in {SYSTEM_COMPILER}: install Tenstorrent's sfpi {_SFPI_VERSION}"
        return Probe(devices=0, reason=reason)
    return Probe(devices=cards)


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
