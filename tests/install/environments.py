"""New virtual environments that know nothing of the checkout."""

import json
import os
import shutil
import subprocess
from pathlib import Path

_OF_THE_TESTS = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "TOKENPLANE_RELEASE")
_VERSION = "import sys; print(sys.version_info.minor if sys.version_info.releaselevel == 'final' else 0)"


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name not in _OF_THE_TESTS}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def find_pythons():
    """The oldest that is supported and the newest at hand, unless `PYTHONS` names two others."""
    if named := os.environ.get("PYTHONS", "").split():
        return {"oldest": named[0], "newest": named[-1]}
    candidates = [*filter(None, (shutil.which(f"python3.{minor}") for minor in range(10, 30)))]
    candidates += Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/3.*/bin/python")
    answers = {path: subprocess.run([path, "-c", _VERSION], capture_output=True, text=True) for path in candidates}
    found = {int(done.stdout): path for path, done in answers.items() if done.returncode == 0}
    assert 10 in found, 'there is no Python 3.10: install one, or name two with PYTHONS="OLDEST NEWEST"'
    return {"oldest": found[10], "newest": found[max(found)]}


class Environment:
    def __init__(self, python, folder):
        self.folder = folder
        run(python, "-m", "venv", folder)

    def run(self, program, *words):
        return run(self.folder / "bin" / program, *words, cwd=self.folder)

    def install(self, *words):
        """Returns the names of all that is installed afterwards."""
        self.run("pip", "install", "--no-compile", *words)
        self.run("pip", "check")
        listed = json.loads(self.run("pip", "list", "--format", "json"))
        return {package["name"].lower().replace("_", "-") for package in listed} - {"pip", "setuptools"}
