"""A Python like that of a rented GPU machine: it has PyTorch's packages and some common ones, and not Tokenplane."""

import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# As docs/cuda.md lists them.
INSTALLED = (
    "attrs", "cuda-bindings", "filelock", "huggingface-hub", "hypothesis", "jinja2", "ml-dtypes", "numpy",
    "nvidia-cuda-nvrtc", "pytest", "pytest-timeout", "rich", "safetensors", "tokenizers", "torch", "typer", "xxhash",
)  # fmt: skip
CARRIED = ("importlib-metadata", "msgspec")


def make_python(folder):
    """A virtual environment of links to this one's copies of `INSTALLED`. Returns its interpreter."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for distribution in _with_dependencies(INSTALLED):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return folder / "bin/python"


def make_wheels(folder):
    """What `benchmarks/gpu/run wheels` would fetch, packed from this environment so that no network is needed."""
    folder.mkdir()
    for distribution in _with_dependencies(CARRIED):
        with zipfile.ZipFile(folder / f"{distribution.name}-{distribution.version}-py3-none-any.whl", "w") as wheel:
            for file in distribution.files:
                if file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))
    return folder


def _with_dependencies(names):
    found, pending = {}, list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in found:
            found[name] = metadata.distribution(name)
            for needed in map(Requirement, found[name].requires or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": ""}):
                    pending.append(needed.name)
    return found.values()
