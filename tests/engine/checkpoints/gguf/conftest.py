import pytest

from tests.support.tiny_gguf import save_gguf


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """Where `model` saves its decoded weights as a checkpoint."""
    return tmp_path_factory.mktemp("twin")


@pytest.fixture(scope="session")
def model(tmp_path_factory, twin):
    """The tiny chat model as a GGUF file of mixed types, alone in its folder, and not to be changed."""
    return save_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf", twin)
