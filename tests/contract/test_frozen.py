"""A plugin that was written for version 1 still conforms, and what version 1 stored still opens whole."""

import json
import shutil
from pathlib import Path

import pytest

from tests.contract.version_1.plugin import ReplayCounter, Version1
from tests.suite.conftest import command  # noqa: F401
from tokenplane_engine import LLM, SamplingParams

FROZEN = Path(__file__).with_name("version_1")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


def assert_as_expected(result, name):
    (output,), expected = result.outputs, EXPECTED[name]
    assert (result.prompt_token_ids, output.token_ids) == (expected["prompt"], expected["tokens"])
    found = [row[token] for row, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert found == pytest.approx(expected["logprobs"], abs=1e-3)


def test_the_plugin_conforms(command):  # noqa: F811
    done = command("conform", "--backend", f"{FROZEN / 'plugin.py'}:Version1", "--require", "dense", "-m", "dense")
    assert done.status == 0, done.output


@pytest.mark.parametrize("backend", ["cpu", "reference", Version1])
def test_the_plain_engine_chats(backend):
    settings = {"kv_cache_dtype": "float32", "extensions": [counter := ReplayCounter()]}
    with LLM(FROZEN / "plain", backend=backend, l2_policy="kv", **settings) as llm:
        assert_as_expected(llm.chat([{"role": "user", "content": "Hello"}], PARAMS)[0], "plain")
        assert (llm.max_model_len, llm.max_num_seqs, llm.stats().trace_replays) == (64, 2, 7)
        assert counter.replays >= 7  # The plugin has no `Lora`, and each fallback splits a trace.


def test_the_packed_engine_speculates_with_its_draft():
    with LLM(FROZEN / "packed", backend="reference", kv_cache_dtype="float32") as llm:
        assert_as_expected(llm.generate(EXPECTED["packed"]["prompt"], PARAMS)[0], "packed")
        assert llm.stats().drafted_tokens


def test_an_engine_keeps_its_limits_and_profiles(command):  # noqa: F811
    about = json.loads(command("inspect", FROZEN / "packed", "--json").output)
    for found, folder in ((about, "packed"), (about["draft"], "packed/draft")):
        stored = json.loads((FROZEN / folder / "config.json").read_text())
        assert stored["builder_config"].items() <= found["builder_config"].items()
        assert all(spans.items() <= found["profiles"][phase].items() for phase, spans in stored["profiles"].items())


def test_the_report_opens_with_every_test_and_its_verdict(command):  # noqa: F811
    done = command("conform", "--open", FROZEN / "report.json", "--html", "page.html")
    assert (done.status, done.output.splitlines()[-1]) == (1, "verdict: failed")
    page, tests = (done.folder / "page.html").read_text(), json.loads((FROZEN / "report.json").read_text())["tests"]
    assert {test["status"] for test in tests} == {"passed", "failed", "unsupported", "fell_back", "not_run"}
    assert [test["id"] for test in tests if test["id"] not in page] == []


def test_the_job_resumes(command, tmp_path):  # noqa: F811
    shutil.copytree(FROZEN / "job", tmp_path, dirs_exist_ok=True)
    options = ["--served-model-name", "plain", "--backend", "reference"]
    done = command("batch", FROZEN / "plain", "in.jsonl", "out.jsonl", *options)
    assert done.status == 0, done.output
    written = (tmp_path / "out.jsonl").read_bytes()
    assert written.startswith((FROZEN / "job/out.jsonl").read_bytes())
    assert [(record["custom_id"], record["error"]) for record in map(json.loads, written.splitlines())] == [
        (name, None) for name in "abc"
    ]
