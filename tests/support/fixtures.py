"""Fixtures of the tiny Llama. A `conftest.py` imports those that its folder uses."""

import shutil

import pytest

from tests.support.tiny_models import save_model
from tokenplane_engine import LLM


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama's folder, not to be changed."""
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def open_llm(tiny):
    """Opens engines, by default over the tiny model on one thread of cpu, and closes them after the test."""
    opened = []

    def make(model=tiny, **settings):
        usual = {} if "backend" in settings else {"backend": "cpu", "threads": 1}
        opened.append(LLM(model, **usual | settings))
        return opened[-1]

    yield make
    for llm in opened:
        llm.close()
