import pytest

from tests.support.puppet import Strings
from tests.support.server_process import Server, until
from tests.support.stand_ins import OlderExtension
from tests.support.tiny_chat_model import save_adapter, save_model
from tokenplane_engine import LLM


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="session")
def offline(folder):
    """The same model with no server. Other tests hold it to transformers."""
    # Beside an extension of version 1, as the server's puppet is, the host computes the log-probabilities.
    with LLM(folder, backend="cpu", threads=1, max_lora_rank=4, extensions=[OlderExtension()]) as llm:
        yield llm


@pytest.fixture(scope="session")
def running(tmp_path_factory, folder, adapter):
    strings = Strings(home := tmp_path_factory.mktemp("server"))
    options = ["--served-model-name", "org/tiny", "--lora", f"tuned={adapter}", *strings.options]
    limits = ["--max-num-seqs", 4, "--max-queue", 2, "--max-body-bytes", 300_000]
    with Server(home, folder, *options, *limits, key="secret", env=strings.env) as server, server.client() as client:
        yield server, strings, client


@pytest.fixture
def server(running):
    """One process for most tests. Each must leave it idle, with every page free and no crash in its log."""
    yield running[0]
    until(running[0].is_idle)
    assert "Traceback" not in running[0].log
    assert "an unexpected" not in running[0].log


@pytest.fixture
def strings(running, server):
    return running[1]


@pytest.fixture
def client(running, server):
    return running[2]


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
