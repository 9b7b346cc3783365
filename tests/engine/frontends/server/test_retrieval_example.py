"""examples/retrieval.py against one real server with three trained models."""

import runpy

from tests.support.paths import ROOT
from tests.support.server_process import Server
from tests.support.tiny_models import SMOLLM

EXAMPLE = ROOT / "examples/retrieval.py"
CASES = [
    ("Which bird makes the longest migration?", "The Arctic tern makes", "Arctic tern"),
    ("What makes the sea rise and fall each day?", "The Moon's gravity", "Moon"),
]


def test_the_example_finds_the_right_document_and_answers_from_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("TOKENPLANE_API_KEY", raising=False)
    with Server(tmp_path, SMOLLM, "--config", EXAMPLE.with_suffix(".yaml")) as server:
        for question, source, answer in CASES:
            monkeypatch.setattr("sys.argv", [EXAMPLE.name, question, "--base-url", f"{server.url}/v1"])
            runpy.run_path(str(EXAMPLE), run_name="__main__")
            found, said = capsys.readouterr().out.split("\nAnswer: ")
            assert found.startswith(f"Source: {source}")
            assert answer in said
