import shutil

import pytest

from tests.support.tiny_encoders import Oracle, save_encoder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def bert_oracle(bert):
    return Oracle(bert)


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("reranker"), scores=True)


@pytest.fixture
def editable_bert(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "bert")
