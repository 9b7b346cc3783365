"""An earlier commit of Tokenplane, installed beside this checkout so that both can be measured in one run."""

import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import MODELS

RELEASE = "27a08e7"
"""The commit that the benchmarks compare with by default."""
ROOT = Path(__file__).resolve().parents[1]

_DISTRIBUTIONS = ("core", "engine", "plugins/reference", "plugins/cpu")


class Release(NamedTuple):
    name: str
    folder: Path
    """It holds the installed packages."""

    @property
    def python(self) -> list[str]:
        """The command that starts Python. Without `site`, this checkout's editable install cannot come first."""
        return [sys.executable, "-S"]

    @property
    def environment(self) -> dict[str, str]:
        """The environment for that command. The dependencies are this checkout's."""
        return {**os.environ, "PYTHONPATH": os.pathsep.join([str(self.folder), *site.getsitepackages()])}

    def can_run(self, size: str) -> bool:
        """Say whether it knows the family of that model. Later commits than the first release are taken to."""
        return self.name != RELEASE or "SmolLM2" in MODELS[size]


def install(commit: str, cache: Path) -> Release:
    """Install `commit` into a folder of `cache`, unless it is there already."""
    name = _git(commit, "rev-parse", "--short=7", "--verify", "--end-of-options", f"{commit}^{{commit}}")
    release = Release(name.decode().strip(), cache / f"tokenplane-{name.decode().strip()}")
    if not release.folder.exists():
        print(f"Compiling the kernels of {release.name}, which takes a minute or two", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            sources, packages = extract(release.name, Path(scratch) / "sources"), Path(scratch) / "packages"
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(packages)]
            subprocess.run([*pip, *(str(sources / part) for part in _DISTRIBUTIONS)], check=True)
            packages.rename(release.folder)
    return release


def extract(commit: str, folder: Path, paths: Sequence[str] = ()) -> Path:
    """Write the files of `commit`, or only those under `paths`, into a new folder."""
    archive = _git(commit, "archive", "--end-of-options", commit, *paths)
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def _git(commit: str, *arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode().strip()
        raise SystemExit(f"git cannot give the sources of {commit} ({reason}): fetch it, or pass --no-baseline")
    return done.stdout
