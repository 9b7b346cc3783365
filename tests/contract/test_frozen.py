"""A plugin that was written for version 1 still conforms, and what each format stored still opens whole."""

import json
import shutil
from pathlib import Path

import pytest

from tests.contract.version_1.plugin import ReplayCounter, Version1
from tests.support.command import command  # noqa: F401
from tokenplane import InvalidInputError
from tokenplane_engine import LLM, SamplingParams

FROZEN = Path(__file__).with_name("version_1")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
EXPECTED |= json.loads((FROZEN.with_name("version_2") / "expected.json").read_text())
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


def assert_as_expected(result, name):
    (output,), expected = result.outputs, EXPECTED[name]
    assert (result.prompt_token_ids, output.token_ids) == (expected["prompt"], expected["tokens"])
    found = [row[token] for row, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert found == pytest.approx(expected["logprobs"], abs=1e-3)


def test_the_plugin_conforms(command):  # noqa: F811
    newer = [
        "experts",
        "head_linear",
        "softcap",
        "sinks",
        "sampling",
        "int8_kv",
        "packed",
        "tensor_parallel",
        "encoder",
    ]
    options = ["--require", "dense", "-m", " or ".join(["dense", *newer]), "--envelope", "small"]
    options += [word for feature in newer for word in ("--require", f"{feature}=fallback")]
    done = command("conform", "--backend", f"{FROZEN / 'plugin.py'}:Version1", *options)
    assert done.status == 0, done.output


@pytest.mark.parametrize("backend", ["cpu", "reference", Version1])
def test_the_plain_engine_chats(backend):
    settings = {"kv_cache_dtype": "float32", "extensions": [counter := ReplayCounter()]}
    with LLM(FROZEN / "plain", backend=backend, l2_policy="kv", **settings) as llm:
        assert_as_expected(llm.chat([{"role": "user", "content": "Hello"}], PARAMS)[0], "plain")
        assert (llm.max_model_len, llm.max_num_seqs, llm.stats().trace_replays) == (64, 2, 7)
        assert counter.replays >= 7  # The plugin has no `Lora`, and each fallback splits a trace.


@pytest.mark.parametrize("version", [1, 2])
def test_an_engine_of_each_format_chats_and_is_checked_for_damage(command, tmp_path, version):  # noqa: F811
    engine = shutil.copytree(FROZEN.with_name(f"version_{version}") / "plain", tmp_path / "engine")
    with LLM(engine, backend="cpu", kv_cache_dtype="float32") as llm:
        assert_as_expected(llm.chat([{"role": "user", "content": "Hello"}], PARAMS)[0], "plain")
    assert json.loads(command("inspect", engine, "--json").output)["format_version"] == version
    weights = bytearray((engine / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (engine / "model.safetensors").write_bytes(weights)
    with pytest.raises(InvalidInputError, match=r"model\.safetensors is not as it was built"):
        LLM(engine, backend="cpu")


def test_a_format_1_engine_opens_with_tokenizer_settings_that_are_now_refused(tmp_path, caplog):
    engine = shutil.copytree(FROZEN / "plain", tmp_path / "engine")
    path = engine / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": {"x": 1}}))
    with LLM(engine, backend="cpu", kv_cache_dtype="float32") as llm:
        assert_as_expected(llm.chat([{"role": "user", "content": "Hello"}], PARAMS)[0], "plain")
    assert "used as it is" in caplog.text


def test_the_packed_engine_speculates_with_its_draft():
    with LLM(FROZEN / "packed", backend="reference", kv_cache_dtype="float32") as llm:
        assert_as_expected(llm.generate(EXPECTED["packed"]["prompt"], PARAMS)[0], "packed")
        assert llm.stats().drafted_tokens


@pytest.mark.parametrize("backend", ["reference", Version1])
def test_an_engine_in_the_general_formats_has_its_weights_on_a_backend_of_either_version(backend):
    with LLM(FROZEN.with_name("version_2") / "general", backend=backend, kv_cache_dtype="float32") as llm:
        assert_as_expected(llm.generate(EXPECTED["general"]["prompt"], PARAMS)[0], "general")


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
    assert "envelope: not tested" in done.output


def test_the_report_of_format_2_opens_with_its_envelope(command):  # noqa: F811
    done = command("conform", "--open", FROZEN.with_name("version_2") / "report.json", "--html", "page.html")
    assert (done.status, done.output.splitlines()[-1]) == (1, "verdict: failed")
    assert "envelope: 1 of 6 dimensions are proven to the end" in done.output
    assert "KVWrite_decode blocks: proven to 4,098 of 1,048,578" in done.output
    assert "k <b>256</b> <small>of 1,025</small>" in (done.folder / "page.html").read_text()


@pytest.mark.parametrize("fetched_since", [[], ["vocab.json", "merges.txt"]])
def test_the_job_resumes(command, tmp_path, fetched_since):  # noqa: F811
    model = shutil.copytree(FROZEN / "plain", tmp_path / "model")
    for name in fetched_since:  # The first release left these on the hub, and tokenizer.json makes them needless.
        (model / name).write_text("{}")
    shutil.copytree(FROZEN / "job", tmp_path, dirs_exist_ok=True)
    options = ["--served-model-name", "plain", "--backend", "reference"]
    done = command("batch", model, "in.jsonl", "out.jsonl", *options)
    assert done.status == 0, done.output
    written = (tmp_path / "out.jsonl").read_bytes()
    assert written.startswith((FROZEN / "job/out.jsonl").read_bytes())
    assert [(record["custom_id"], record["error"]) for record in map(json.loads, written.splitlines())] == [
        (name, None) for name in "abc"
    ]
