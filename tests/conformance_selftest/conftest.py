from contextlib import closing

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.command import command  # noqa: F401
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel


@pytest.fixture
def conform(command):  # noqa: F811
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
