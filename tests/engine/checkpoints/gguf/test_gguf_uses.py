"""A GGUF file wherever a model is taken. The oracle is transformers, or PEFT, on the weights as the package decodes."""

import json
import shutil

import gguf
import numpy as np
import pytest

from tests.support import batch_files
from tests.support import tiny_chat_model as chat
from tests.support.command import run
from tests.support.server_process import Server
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_gguf import METADATA, Type, random_blocks, save_gguf, write_gguf
from tests.support.tiny_models import greedy, oracle, oracle_logprobs, random_tokens, tokens_of
from tokenplane import InvalidInputError, LoraCacheConfig
from tokenplane_engine import BuilderConfig, SamplingParams, build
from tokenplane_engine.building.description import describe
from tokenplane_engine.frontends.batch.job import run_job
from tokenplane_engine.inspection.forecast import forecast
from tokenplane_engine.llm import Internals
from tokenplane_engine.models.loading import read_model

IDS = random_tokens(30)
HELLO = [{"role": "user", "content": "Hello"}]
EXACT = {"backend": "reference", "kv_cache_dtype": "float32"}
ADAPTERS = {"max_lora_rank": 8, "lora_cache": LoraCacheConfig(dtype="float32")}


def logprobs(llm, **more):
    (result,) = llm.generate([IDS], greedy(1, prompt_logprobs=chat.VOCAB), **more)
    return np.array([[row[token] for token in range(chat.VOCAB)] for row in result.prompt_logprobs[1:]])


def test_a_file_gives_the_logprobs_of_its_decoded_weights(model, twin, open_llm):
    found = logprobs(open_llm(model, **EXACT))
    np.testing.assert_allclose(found, oracle_logprobs(oracle(twin), IDS)[:-1], atol=1e-4)


def test_the_text_and_the_end_token_come_from_the_file_and_nothing_is_written(model, twin, open_llm):
    ours, theirs = (open_llm(source, **EXACT) for source in (model, twin))
    for params in (SamplingParams(max_tokens=8), SamplingParams(max_tokens=8, logit_bias={chat.EOS: 100})):
        (found,), (expected,) = ours.chat(HELLO, params), theirs.chat(HELLO, params)
        assert (found.prompt_token_ids, found.outputs[0].text) == (expected.prompt_token_ids, expected.outputs[0].text)
    assert found.outputs[0].finish_reason == "stop"
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.parametrize("copies", [False, True])
def test_an_adapter_gives_pefts_result_on_the_decoded_weights(copies, model, twin, open_llm, tmp_path):
    adapter = save_adapter(twin, tmp_path, copies=copies)
    llm = open_llm(model, **EXACT, **ADAPTERS)
    found = logprobs(llm, lora=adapter)
    np.testing.assert_allclose(found, oracle_logprobs(adapted(twin, adapter), IDS)[:-1], atol=1e-4)
    assert np.abs(found - logprobs(llm)).max() > 0.01


def test_an_engine_keeps_the_files_weights_and_text(model, open_llm, tmp_path):
    source, engine = shutil.copy(model, tmp_path), tmp_path / "engine"
    build(source, engine, BuilderConfig(max_input_len=64))
    (tmp_path / model.name).unlink()
    built, original = read_model(engine).tensors, read_model(model).tensors
    for name, weight in original.items():
        assert (built[name].format, built[name].dtype) == (weight.format, weight.dtype)
        np.testing.assert_array_equal(built[name].widened().load(), weight.widened().load())
    assert open_llm(engine).chat(HELLO, greedy(8))[0].outputs == open_llm(model).chat(HELLO, greedy(8))[0].outputs
    assert describe(engine)["quantization"] == "4-bit affine, 4-bit codebook, 5-bit affine, int4, int8"


def test_only_a_file_of_floats_may_be_rounded(model, open_llm, tmp_path):
    with pytest.raises(InvalidInputError, match="quantised already"):
        build(model, tmp_path / "engine", quantization="int4")
    with pytest.raises(InvalidInputError, match="quantised already"):
        open_llm(model, quantization="int8")
    floats = save_gguf(tmp_path / "m.gguf", tmp_path / "twin", [Type.BF16])
    rounded = (open_llm(source, quantization="int8", **EXACT) for source in (floats, tmp_path / "twin"))
    np.testing.assert_allclose(*map(logprobs, rounded), atol=1e-4)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_file_drafts_for_its_checkpoint(quantization, model, twin, open_llm):
    speculative = {"method": "draft", "model": model, "adaptive": False}
    llm = open_llm(twin, speculative=speculative, quantization=quantization)
    expected = open_llm(twin, quantization=quantization).generate([IDS], greedy(20))
    assert tokens_of(llm.generate([IDS], greedy(20))) == tokens_of(expected)
    assert llm.stats().accepted_tokens > 10


def test_a_bound_lm_head_is_not_rounded_to_the_files_type(model, twin, open_llm):
    head = np.random.default_rng(0).normal(0, 0.2, (chat.VOCAB, chat.HIDDEN))
    found = []
    for source in (model, twin):
        llm = open_llm(source, max_lm_heads=1, **EXACT)
        llm.bind_lm_head(0, head)
        found.append([llm.generate([IDS], greedy(3, logprobs=0, lm_head=index))[0].outputs[0] for index in (0, None)])
    for ours, theirs in zip(*found, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == [pytest.approx(step, abs=1e-4) for step in theirs.logprobs]


def test_widening_is_said_once(open_llm, model, tmp_path, caplog):
    tensors = {one.name: (one.data, one.tensor_type) for one in gguf.GGUFReader(model).tensors}
    for name in ("blk.0.attn_v.weight", "blk.1.attn_v.weight"):
        tensors[name] = random_blocks(Type.NVFP4, (chat.HIDDEN, chat.HIDDEN)), Type.NVFP4
    open_llm(write_gguf(tmp_path / "m.gguf", METADATA, tensors), **EXACT)
    (message,) = caplog.messages
    assert "NVFP4 tensors are widened with the same values" in message


def test_inspect_gives_the_types_and_the_memory_of_a_real_load(model, open_llm, monkeypatch):
    expected = {}
    for one in gguf.GGUFReader(model).tensors:
        expected[one.tensor_type.name] = expected.get(one.tensor_type.name, 0) + one.n_bytes
    weights = Internals.of(open_llm(model)).engine.runner.weights
    monkeypatch.setattr("tokenplane_engine.checkpoints.gguf.weights.read_unchanged", lambda *_: pytest.fail("read"))
    about = forecast(model, backend="cpu")
    assert about["gguf_bytes"] == expected
    assert about["memory_bytes"]["weights"] == sum(buffer.spec.nbytes for buffer in weights.values())
    assert about["memory_bytes"]["weights"] <= 1.15 * sum(expected.values())
    assert {"int4", "int8", "5-bit affine", "4-bit codebook"} <= set(about["weight_bytes"])
    assert (about["runs"], about["fallbacks"]) == (True, [])


def test_a_batch_job_resumes_with_the_same_file_under_any_name_and_with_no_other(model, tmp_path):
    source = batch_files.write_lines(tmp_path / "in.jsonl", map(batch_files.request, range(3)))
    target = tmp_path / "out.jsonl"
    run_job(batch_files.config(model), source, target)
    whole = batch_files.answers(target)
    target.write_bytes(target.read_bytes().splitlines(keepends=True)[0])
    other = save_gguf(tmp_path / model.name, tmp_path / "twin", [Type.Q8_0])
    with pytest.raises(InvalidInputError, match=r"another model \(it differs in GGUF file 1 of 1\)"):
        run_job(batch_files.config(other), source, target)
    run_job(batch_files.config(shutil.copy(model, tmp_path / "renamed.gguf")), source, target)
    assert batch_files.answers(target) == whole
    assert all(choices and not error for _, choices, _, error in whole)


def test_a_batch_job_notices_a_change_in_any_part(tmp_path):
    source = batch_files.write_lines(tmp_path / "in.jsonl", map(batch_files.request, range(2)))
    target = tmp_path / "out.jsonl"
    config = batch_files.config(save_gguf(tmp_path / "m.gguf", tmp_path / "twin", split_max_tensors=11))
    run_job(config, source, target, batch_files.echo)
    last = tmp_path / "m-00002-of-00002.gguf"
    last.write_bytes(last.read_bytes()[:-40] + bytes(40))
    with pytest.raises(InvalidInputError, match="differs in GGUF file 2 of 2"):
        run_job(config, source, target, batch_files.echo)


@pytest.mark.slow
def test_the_commands_take_a_file(model, open_llm, tmp_path):
    options = ["--backend", "cpu", "--threads", 1]
    (expected,) = open_llm(model).chat(HELLO, SamplingParams(max_tokens=5))
    text = expected.outputs[0].text
    assert run("generate", model, "Hello", "--chat", "--max-tokens", 5, *options)[:2] == (0, text + "\n")
    assert text in run("chat", model, "--max-tokens", 5, *options, stdin=b"Hello\n")[1]
    assert "0.0 MB of Q8_0" in run("inspect", model, *options[:2])[1]
    report = json.loads(run("bench", model, "--work", "decode", "--rounds", 1, "--json", *options)[1])
    assert list(report["results"]) == ["decode"]
    assert run("build", model, tmp_path / "engine")[0] == 0
    assert "Weights: 4-bit affine" in run("inspect", tmp_path / "engine")[1]
    with Server(tmp_path, model) as server, server.client() as client:
        assert [served.id for served in client.models.list()] == [str(model)]
        reply = client.chat.completions.create(model=str(model), messages=HELLO, max_tokens=5, temperature=0)
        assert reply.choices[0].message.content == text
