"""These tests, but for test_goldens.py, run in the environment that rules.mk makes, with one chip for each process."""

import functools
import importlib.util
import os
import types

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.package import find_ttnn_package
from tokenplane_conformance.harness.tiny_model import TinyModel
from tokenplane_engine import LLM


def pytest_ignore_collect(collection_path):
    """Leaves out the files that are for the other environment: the main one has PyTorch, and ttnn's has ttnn."""
    if collection_path.name == "test_goldens.py":
        can_run = importlib.util.find_spec("torch") and find_ttnn_package()
    else:
        can_run = importlib.util.find_spec("ttnn")
    return None if can_run else True


@pytest.fixture(scope="session")
def chip():
    return os.environ.get("TTNN_CHIP", "wormhole")


@pytest.fixture(scope="session")
def shadow(chip):
    from tests.plugins.ttnn.shadow.library import install

    return install(chip)


@pytest.fixture
def ttnn(shadow):
    """The shadow, with its counts at zero."""
    shadow.calls.clear()
    return shadow


@pytest.fixture
def device(ttnn):
    with tp.open_device("ttnn", fallback=False) as device:
        yield device


@pytest.fixture
def no_weight_transfers(monkeypatch):
    """For tests that compute no values: a large weight becomes a stack without crossing to the host."""
    monkeypatch.setattr("tokenplane_ttnn.storage.Matrix._download", lambda self: None)
    monkeypatch.setattr("tokenplane_ttnn.storage.Matrix._upload", lambda self, shards: None)


@pytest.fixture
def open_model(ttnn, tmp_path, monkeypatch, no_weight_transfers):
    """Opens a published model's shape by its name, with no weights and no values."""
    from tests.plugins.ttnn.large_models import open_without_values

    return functools.partial(open_without_values, ttnn, tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer Qwen3, which has every kernel of a Llama and norms its heads too."""
    model = TinyModel(types.SimpleNamespace(rng=np.random.default_rng(0), capabilities=tp.Capabilities()), "qwen3")
    model.folder = tmp_path_factory.mktemp("tiny")
    model.save(model.folder)
    return model


@pytest.fixture
def open_llm(ttnn, tiny):
    def make(model=tiny.folder, **settings):
        small = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "num_blocks": 100, "block_size": 32}
        return LLM(model, **{"backend": "ttnn", "fallback": False} | small | settings)

    return make
