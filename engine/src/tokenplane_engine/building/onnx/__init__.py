"""Turns an exported ONNX graph back into a checkpoint. Only `import_onnx` needs the onnx extra."""

import importlib.util
from pathlib import Path

from tokenplane import UnsupportedError


def import_onnx(folder: Path, staging: Path) -> None:
    """Write the model that `folder` holds as ONNX into the empty folder `staging`, as a checkpoint, and check it."""
    for package in ("onnx", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise UnsupportedError(f'reading ONNX needs {package}, which is not installed: pip install "./core[onnx]"')
    from tokenplane_engine.building.onnx.conversion import convert

    convert(folder, staging)
