import pytest

from tests.server.folders import save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny model's folder, not to be changed."""
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"
