"""The saved results. A run adds to those of earlier runs, and replaces only what it measures again."""

import json
from pathlib import Path
from typing import Any

from tokenplane import open_device

_VERSION = 2

Parts = dict[str, dict[str, Any]]
"""One processor's results, by part and then by the size of the model."""


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.processors: dict[str, Parts] = {}
        if path.exists():
            saved = json.loads(path.read_text())
            if saved.get("version") != _VERSION:
                raise SystemExit(f"{path} is not of version {_VERSION}: move it away, or give another --out")
            self.processors = saved["processors"]

    def of(self, processor: str, part: str) -> dict[str, Any]:
        """Return a part's results by size, for the caller to change and then `save`."""
        return self.processors.setdefault(processor, {}).setdefault(part, {})

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps({"version": _VERSION, "processors": self.processors}, indent=1))
        partial.replace(self._path)


def this_processor(threads: int) -> str:
    """Name the processor, the instruction set that cpu uses on it, and the threads."""
    with open_device("cpu", threads=threads) as device:
        name = device.capabilities.device_name
    flags = Path("/proc/cpuinfo")
    if flags.exists() and "amx_tile" in flags.read_text():
        return f"{name}, with AMX"
    return name
