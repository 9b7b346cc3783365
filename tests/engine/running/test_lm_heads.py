"""LM heads that are bound at run time, and switched between steps."""

import numpy as np
import pytest
import torch

from tests.support.lm_heads import HEADS, predict
from tests.support.stand_ins import Fault, Rigid
from tests.support.tiny_models import greedy, oracle, random_tokens, save_model, tokens_of
from tokenplane import InvalidInputError


def with_heads(llm, heads=HEADS):
    for index, weight in enumerate(heads):
        llm.bind_lm_head(index, weight)
    return llm


@pytest.mark.parametrize("backend", ["cpu", "reference", Rigid])
def test_a_code_predictor_takes_another_head_at_each_step_with_no_new_capture(open_llm, tiny, backend):
    llm, prompt = open_llm(backend=backend, max_lm_heads=15, kv_cache_dtype="float32", fallback=False), random_tokens(9)
    own = llm.generate([prompt], greedy(4))
    before = llm.stats()
    (output,) = with_heads(llm).generate([prompt], greedy(15, lm_head=range(15), logprobs=0))[0].outputs
    tokens, logprobs = predict(oracle(tiny), prompt, HEADS)
    assert output.token_ids == tokens
    assert [next(iter(row.values())) for row in output.logprobs] == pytest.approx(logprobs, abs=2e-4)
    assert llm.stats().trace_captures == before.trace_captures
    assert llm.stats().trace_replays == before.trace_replays + 14
    assert llm.generate([prompt], greedy(4)) == own


@pytest.mark.parametrize("settings", [{}, {"quantization": "int4", "speculative": {"method": "ngram"}}], ids=str)
def test_requests_with_other_heads_take_turns_and_keep_their_bits(open_llm, settings):
    llm = with_heads(open_llm(max_lm_heads=15, block_size=4, num_blocks=20, **settings))
    params = [greedy(18, lm_head=head, logprobs=1) for head in (None, 3, range(15), [4, 2], range(15))]
    params.append(greedy(6, lm_head=[1, 0], beam_width=2))
    prompts = [[1, 2, 3] * 3] * len(params)
    expected = [llm.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    assert llm.generate(prompts, params) == expected
    assert expected[0] == open_llm(**settings).generate(prompts[0], params[0])[0]
    assert len({tuple(tokens) for tokens in tokens_of(expected)}) == 5


def test_a_head_can_be_bound_again_and_a_tied_embedding_is_left_alone(open_llm, tmp_path):
    folder, prompt = save_model(tmp_path, tie_word_embeddings=True), random_tokens(9)
    llm, model = open_llm(folder, max_lm_heads=1), oracle(folder)
    for head in HEADS[:2]:
        llm.bind_lm_head(0, torch.tensor(head))
        assert tokens_of(llm.generate([prompt], greedy(5, lm_head=0))) == [predict(model, prompt, [head] * 5)[0]]


def test_a_failed_switch_fails_its_request_alone(open_llm):
    fault = Fault("copy", RuntimeError("glitch"), times=0)
    llm = with_heads(open_llm(max_lm_heads=2, extensions=[fault]), HEADS[:2])
    params = [greedy(4, lm_head=0), greedy(4, lm_head=1)]
    expected, fault.times = llm.generate(["hi"] * 2, params), 1
    failed, other = llm.generate(["hi"] * 2, params, return_errors=True)
    assert "glitch" in str(failed)
    assert other == expected[1]


def test_bad_heads_are_named(open_llm):
    llm = open_llm(max_lm_heads=2)
    for index, weight, named in [
        (2, HEADS[0], "max_lm_heads"), (-1, HEADS[0], "max_lm_heads"), (0, HEADS[0].T, r"\[258, 96\]"),
        (0, HEADS[0] * np.inf, "finite"), (0, "head", "array"),
    ]:  # fmt: skip
        with pytest.raises(InvalidInputError, match=named):
            llm.bind_lm_head(index, weight)
    for head, named in ((0, "not bound"), (2, "max_lm_heads"), (-1, "lm_head"), ([], "lm_head"), ("a", "lm_head")):
        with pytest.raises(InvalidInputError, match=named):
            llm.generate("hi", greedy(1, lm_head=head))
