"""`tokenplane serve --config FILE` gives what the same options give on the command line."""

import shlex

import pytest

from tokenplane import InvalidInputError
from tokenplane_engine.frontends.cli.app import build_app

FILE = """\
# Café
model: org/name
port: 9000
api-key: [012345, "b#c"]
served_model_name: no
allowed-origins: https://app.example
revision: 1.10
max-model-len: 4_096
client-timeout: 1e1
enable-prefix-caching: false
no-fallback: true
trace: none
lora:
  tuned: adapters/one
backend-option:
  - spin=3
speculative: {method: ngram, num_speculative_tokens: 3}
limit-mm-per-prompt:
  image: 4
mm-processor-kwargs: {size: {longest_edge: 512}}
"""
WORDS = """org/name --port 9000 --api-key 012345 --api-key b#c --served-model-name no --revision 1.10 --trace none
--allowed-origins https://app.example --max-model-len 4096 --client-timeout 10 --no-enable-prefix-caching --no-fallback
--lora tuned=adapters/one --backend-option spin=3 --speculative ngram,num_speculative_tokens=3
--limit-mm-per-prompt image=4 --mm-processor-kwargs '{"size": {"longest_edge": 512}}'
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Gives the two configurations that a server would start with."""
    started = []
    monkeypatch.setattr("tokenplane_engine.frontends.server.process.run_server", lambda *both: started.append(both))
    monkeypatch.chdir(tmp_path)

    def run(words, text=None, encoding="utf-8"):
        if text is not None:
            (tmp_path / "serve.yaml").write_bytes(text.encode(encoding))
            words += " --config serve.yaml"
        build_app("serve")(["serve", *shlex.split(words)], standalone_mode=False)
        return started.pop()

    return run


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_means_what_the_command_line_does(serve, encoding, line_end):
    assert serve("", FILE.replace("\n", line_end), encoding) == serve(WORDS)


def test_the_command_line_wins_even_with_a_default_value(serve):
    service, server = serve("other --port 8000 --api-key z --fallback", FILE)
    assert (service.model, service.settings["fallback"], server.port, server.api_keys) == ("other", True, 8000, ("z",))
    assert service.settings["max_model_len"] == 4096


def test_a_file_may_be_named_from_the_home_folder(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.jinja").write_text("{{ messages }}")
    assert serve("m", "chat-template: ~/mine.jinja") == serve("m --chat-template mine.jinja")


def test_a_file_with_only_comments_changes_nothing(serve):
    assert serve("m", "---\n# port: 1\n") == serve("m", "") == serve("m")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nmax-model-length: 2", "serve.yaml, line 2: max-model-length is not an option: did you mean max-mod"),
        ("gpu-memory-utilization: 0.9", "gpu-memory-utilization is not an option"),
        ("config: other.yaml", "config is not an option"),
        ("max_queue: 1\nmax-queue: 2", "line 2: max-queue is given twice"),
        ("port: eighty", "line 1: port has a wrong value"),
        ("fallback: maybe", "fallback has a wrong value"),
        ("port: [1, 2]", "port takes a single value"),
        ("api-key:", "api-key has no value"),
        ("api-key: []", "api-key is empty"),
        ("api-key: !hidden", "put it in quotes"),
        ("api-key: ${hidden}", "api-key names a variable"),
        ("api-key: [a, $HIDDEN_KEY]", "api-key names a variable"),
        ("api-key: {a: hidden}", "not a mapping"),
        ('port: 1\napi-key: "hidden', "line 2: this is not valid YAML"),
        ("port: 1\n---\nport: 2", "expected a single document"),
        ("port=8000", "must hold lines of NAME: VALUE"),
        ("port: \0", "not valid YAML"),
    ],
)
def test_a_mistake_is_refused_by_name(serve, text, message):
    with pytest.raises(InvalidInputError, match=message) as caught:
        serve("m", text)
    assert "hidden" not in str(caught.value)


def test_a_missing_file_is_named(serve):
    with pytest.raises(InvalidInputError, match=r"cannot read gone\.yaml"):
        serve("m --config gone.yaml")
