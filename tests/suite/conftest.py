import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import attrs
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel

ROOT = Path(__file__).parents[2]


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


@pytest.fixture
def conform(command):
    return lambda backend, *words, **more: command(
        "conform", "--backend", backend, "--report", "report.json", *words, **more
    )


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random two-layer Llama, whose tokens are the words w0, w1 and so on."""
    folder = tmp_path_factory.mktemp("tiny")
    with closing(Claim("reference", {})) as claim:
        TinyModel(Rig(claim, [0]), "llama").save(folder)
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
