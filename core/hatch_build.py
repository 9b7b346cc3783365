"""Writes the extras so that they install the distributions that sit beside core.

A bare name would send pip to an index. So in a checkout each sibling is a direct reference to its
folder; in a release build (``TOKENPLANE_RELEASE``) or a source package it is pinned by version.
"""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

FOLDERS = {
    "engine": "engine",
    "reference": "plugins/reference",
    "cpu": "plugins/cpu",
    "cuda": "plugins/cuda",
    "ttnn": "plugins/ttnn",
    "conformance": "tests/conformance",
}
# Each extra lists every sibling that it needs, so that none is ever looked up by name.
EXTRAS = {
    "reference": ("engine", "reference"),
    "cpu": ("engine", "reference", "cpu"),
    "cuda": ("engine", "reference", "cuda"),
    "ttnn": ("engine", "reference", "ttnn"),
    "conformance": ("engine", "reference", "conformance"),
    "serve": ("engine[serve]", "reference"),
    "onnx": ("engine[onnx]", "reference"),
    "ray": ("engine[ray]", "reference"),
}


class SiblingExtras(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["optional-dependencies"] = {
            extra: [self._requirement(part, metadata["version"]) for part in parts] for extra, parts in EXTRAS.items()
        }

    def _requirement(self, part: str, version: str) -> str:
        folder = Path(self.root).resolve().parent / FOLDERS[part.partition("[")[0]]
        if os.environ.get("TOKENPLANE_RELEASE") or not (folder / "pyproject.toml").is_file():
            return f"tokenplane-{part}=={version}"
        return f"tokenplane-{part} @ {folder.as_uri()}"
