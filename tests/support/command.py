"""Runs the `tokenplane` command as a process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from tests.support.paths import ROOT

COMMAND = [sys.executable, "-m", "tokenplane_engine"]


def run(*arguments, stdin=b""):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@attrs.frozen
class Finished:
    status: int
    output: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())


@pytest.fixture
def command(tmp_path):
    """Runs `tokenplane` in an empty folder, from which the backends of these tests can be imported."""

    def run(*words, path=()):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, *path))), "COLUMNS": "200"}
        done = subprocess.run(
            [sys.executable, "-m", "tokenplane_engine", *map(str, words)],
            cwd=tmp_path, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        return Finished(done.returncode, done.stdout, tmp_path)

    return run
