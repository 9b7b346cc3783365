import functools
import shutil

import pytest

from tests.support.tiny_picture_models import save_picture_model


@pytest.fixture(scope="session")
def picture_model(tmp_path_factory):
    """Gives the folder of a family's tiny model, not to be changed."""
    return functools.cache(lambda family: save_picture_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def smol(picture_model):
    return picture_model("idefics3")


@pytest.fixture
def qwen(picture_model):
    return picture_model("qwen3_vl")


@pytest.fixture
def editable_smol(smol, tmp_path):
    return shutil.copytree(smol, tmp_path / "model")
