"""SmolLM2-135M against transformers in float32."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.beams import transformers_beams
from tests.support.paths import ROOT
from tests.support.stand_ins import limited
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_models import SMOLLM, greedy, oracle, oracle_logprobs
from tokenplane import hookimpl
from tokenplane_cpu import CpuBackend
from tokenplane_engine import LLM, SamplingParams

QUESTION = [{"role": "user", "content": "Explain in two sentences why the sky is blue."}]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def model():
    return oracle(SMOLLM)


@pytest.fixture(scope="module")
def passage(tokenizer, model):
    ids = tokenizer((ROOT / "tests/data/passage.txt").read_text()).input_ids[:701]
    assert len(ids) == 701
    return ids, oracle_logprobs(model, ids)


@pytest.fixture(scope="module", params=["cpu", pytest.param("reference", marks=pytest.mark.slow)])
def llm(request):
    with LLM(SMOLLM, backend=request.param, fallback=False) as llm:
        yield llm


def assert_close(llm, ids, expected, **more):
    (result,) = llm.generate([ids], greedy(1, prompt_logprobs=5), **more)
    rows = result.prompt_logprobs
    assert rows[0] is None
    errors = np.array([abs(rows[at][ids[at]] - expected[at - 1, ids[at]]) for at in range(1, 701)])
    likeliest = [abs(value - expected[at - 1, token]) for at in range(1, 701) for token, value in rows[at].items()]
    print(f"{llm.backend}: worst {errors.max():.5f}, mean {errors.mean():.6f}")
    assert max(likeliest) < 0.03
    assert errors.mean() < 0.002


def test_log_probabilities_match_at_every_position(llm, passage):
    assert_close(llm, *passage)


class LogitsTap:
    """An extension that keeps the logits that the engine reads, since a request for them all would be slow."""

    contract_version = 1  # Beside such an extension, the engine scores on the host, and so reads the logits.

    def __init__(self):
        self.rows = []

    @hookimpl(wrapper=True)
    def read(self, buffer):
        data = yield
        if buffer.spec.name == "logits":
            self.rows.append(data.copy())
        return data


def test_an_int8_cache_costs_less_than_int8_weights(passage):
    """The bound is half of the mean KL divergence of int8 weights, which is 0.003."""
    (ids, expected), tap = passage, LogitsTap()
    with LLM(SMOLLM, backend="cpu", kv_cache_dtype="int8", fallback=False, extensions=[tap]) as llm:
        llm.generate([ids], greedy(1, prompt_logprobs=0))
    found = torch.from_numpy(np.concatenate(tap.rows)[:700]).double().log_softmax(-1).numpy()
    assert (np.exp(expected[:700]) * (expected[:700] - found)).sum(axis=1).mean() < 0.0015


@pytest.mark.parametrize("mebibytes", [128, 32])
def test_they_match_within_a_largest_buffer(passage, mebibytes):
    """As on WebGPU, everything is float32, so the tied embedding takes 108 MiB."""
    backend = limited(mebibytes << 20, CpuBackend, weight_dtypes=("float32",), kv_dtypes=("float32",))
    with LLM(SMOLLM, backend=backend, fallback=False) as llm:
        assert_close(llm, *passage)
        (result,) = llm.generate("The capital of France is", greedy(1))
    assert result.outputs[0].text == " Paris"


@pytest.mark.slow
def test_they_match_pefts_under_an_adapter(passage, tmp_path):
    (ids, plain), folder = passage, save_adapter(SMOLLM, tmp_path, r=16, strength=0.03)
    expected = oracle_logprobs(adapted(SMOLLM, folder), ids)
    assert np.abs(expected - plain).mean() > 0.1
    with LLM(SMOLLM, backend="cpu", max_lora_rank=16, fallback=False) as llm:
        assert_close(llm, ids, expected, lora=folder)


def test_beams_match(tokenizer, model):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    short = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of France?"}], add_generation_prompt=True, return_dict=False
    )
    with LLM(SMOLLM, backend="cpu") as llm:
        results = llm.generate([prompt, short], SamplingParams(beam_width=4, max_tokens=14))
    for result in results:
        tokens, scores = transformers_beams(model, result.prompt_token_ids, 4, 14, [tokenizer.eos_token_id])
        assert [output.token_ids for output in result.outputs] == tokens
        assert [output.score for output in result.outputs] == pytest.approx(scores, abs=0.002)


def test_a_greedy_chat_matches(llm, tokenizer, model):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=64)[0, len(prompt) :].tolist()
    (result,) = llm.chat(QUESTION, SamplingParams(max_tokens=64))
    assert result.prompt_token_ids == prompt
    assert result.outputs[0].token_ids == expected
    assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert llm.stats().trace_replays >= len(expected) - 1


def test_an_empty_prompt_fails_and_the_next_works(llm):
    bad, good = llm.generate(["", "The capital of France is"], greedy(1), return_errors=True)
    assert "empty" in str(bad)
    assert good.outputs[0].text == " Paris"


def test_the_real_model_gives_the_same_bits_alone_and_in_a_crowd(passage):
    ids, params = passage[0], greedy(6, logprobs=20)
    with LLM(SMOLLM, backend="cpu", threads=1, trace="none") as llm:
        (alone,) = llm.generate([ids[:270]], params)
    with LLM(SMOLLM, backend="cpu", threads=3, trace="all", block_size=8, max_num_batched_tokens=100) as llm:
        crowd = llm.generate([ids[300:340], ids[:270], ids[400:410]], params)
    assert crowd[1] == alone


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.01), ("int4", 0.3)])
def test_quantised_weights_stay_close(passage, quantization, most):
    ids, expected = passage
    with LLM(SMOLLM, backend="cpu", quantization=quantization, fallback=False) as llm:
        (result,) = llm.generate([ids[:300]], greedy(1, prompt_logprobs=0))
    # The rise in the text's mean negative log-likelihood.
    rise = np.mean([expected[at - 1, ids[at]] - result.prompt_logprobs[at][ids[at]] for at in range(1, 300)])
    assert 0 < abs(rise) < most


@pytest.mark.slow
def test_three_shards_match_at_every_position_and_in_a_greedy_answer(passage, tokenizer, model):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :].tolist()
    with LLM(SMOLLM, backend="reference", tensor_parallel_size=3, fallback=False, max_model_len=1024) as llm:
        assert_close(llm, *passage)
        assert llm.generate([prompt], greedy(8))[0].outputs[0].token_ids == expected
