"""The agent in `examples/` runs against a real server."""

import runpy
import sys

import pytest

from tests.engine.frontends.translated.prompts import said_call
from tests.support.paths import ROOT
from tests.support.server_process import Server
from tests.support.tiny_chat_model import EOS, make_tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CALL_LINE = 'count_stock({"product": "lamp"}) -> {"product": "lamp", "in_stock": 17}'


def run_agent(server, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TOKENPLANE_API_KEY", server.key or "unused")
    monkeypatch.setattr(sys, "argv", ["agent.py", "How many lamps are in stock?", "--url", f"{server.url}/v1"])
    runpy.run_path(str(ROOT / "examples" / "agent.py"), run_name="__main__")
    return capsys.readouterr().out.splitlines()


def test_the_agent_runs_a_scripted_models_call_and_prints_its_answer(server, strings, monkeypatch, capsys):
    end = make_tokenizer().id_to_token(EOS)
    strings.say(f"{said_call('count_stock', product='lamp')}{end}There are 17.")
    assert run_agent(server, monkeypatch, capsys) == [CALL_LINE, "There are 17."]


@pytest.mark.slow
def test_the_real_model_granite_answers_the_agent_from_its_tool(tmp_path, monkeypatch, capsys):
    with Server(tmp_path, GRANITE, "--quantization", "int8", "--max-model-len", 2048, patience=1200) as server:
        call, *answer = run_agent(server, monkeypatch, capsys)
    assert call == CALL_LINE
    assert "17" in "".join(answer)
