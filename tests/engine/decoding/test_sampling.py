"""Sampling, against transformers' logits processors and against exact distributions."""

import numpy as np
import pytest
import torch

from tests.support.distributions import exact_distribution
from tests.support.tiny_models import EOS, VOCAB, edit_json, greedy, oracle, oracle_logits, random_tokens, tokens_of
from tokenplane import InvalidInputError
from tokenplane_engine import SamplingParams
from tokenplane_engine.decoding.distribution import Ranking, Truncation, draw_from_candidates

RULES = [
    Truncation(1.0, 0, 1.0, 0.0),
    Truncation(0.7, 5, 1.0, 0.0),
    Truncation(1.3, 30, 0.8, 0.0),
    Truncation(1.0, 6, 0.7, 0.0),
    Truncation(1.0, 0, 0.3, 0.0),
    Truncation(1.5, 0, 0.9, 0.0),
    Truncation(1.0, 0, 1.0, 0.5),
    Truncation(2.0, 0, 0.95, 0.2),
]


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("source", ["logits", "candidates"])
def test_an_even_grid_of_draws_gives_the_exact_distribution(rule, source):
    logits = np.random.default_rng(0).normal(0, 1.5, 50).astype(np.float32)
    ids = np.argsort(-logits)[:8]
    probabilities = torch.tensor(logits / rule.temperature).softmax(-1)[ids].tolist()
    count, drawn = 5000, []
    for index in range(count):
        uniform = (index + 0.5) / count
        if source == "logits":
            drawn.append(Ranking(logits, rule).draw(uniform))
        else:
            drawn.append(draw_from_candidates(ids, probabilities, rule, uniform, lambda: logits))
    found, expected = np.bincount(drawn, minlength=50) / count, exact_distribution(logits, rule)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert not found[expected == 0].any()


def test_tied_logits_are_equally_likely():
    drawn = [Ranking(np.zeros(4, np.float32), RULES[0]).draw(u) for u in (0.1, 0.3, 0.6, 0.9)]
    assert drawn == [0, 1, 2, 3]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rule", [RULES[0], RULES[2], RULES[5]], ids=str)
def test_the_engine_samples_the_models_distribution(open_llm, tiny, backend, rule):
    params = [SamplingParams(**rule._asdict(), n=1000, seed=seed, max_tokens=1) for seed in range(3)]
    results = open_llm(backend=backend).generate([[5, 6]] * 3, params)
    counts = np.bincount([out.token_ids[0] for result in results for out in result.outputs], minlength=VOCAB)
    expected = 3000 * exact_distribution(oracle_logits(oracle(tiny), [5, 6])[-1], rule)
    kept = expected > 0
    assert not counts[~kept].any()
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_squared < kept.sum() + 4 * np.sqrt(2 * kept.sum())


def test_a_seeded_request_repeats_beside_unseeded_ones_which_do_not(open_llm):
    llm, seeded, unseeded = open_llm(), greedy(30, temperature=1, seed=7, n=2), greedy(30, temperature=1)
    (alone,) = llm.generate("hi", seeded)
    first, mixed, last = llm.generate(["hi"] * 3, [unseeded, seeded, unseeded])
    assert mixed == alone
    assert [output.index for output in alone.outputs] == [0, 1]
    assert len({tuple(output.token_ids) for result in (first, last, alone) for output in result.outputs}) == 4


@pytest.mark.parametrize(
    "sharp",
    [{"temperature": 1e-4}, {"temperature": 1e-300}, {"top_p": 1e-4}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1}],
)
@pytest.mark.parametrize("edit", [{}, {"logit_bias": {0: 0}}])
def test_a_very_sharp_setting_is_greedy(open_llm, sharp, edit):
    llm, params = open_llm(), greedy(20, **{"temperature": 1, "seed": 0} | sharp | edit)
    assert tokens_of(llm.generate("hi", params)) == tokens_of(llm.generate("hi", greedy(20)))


def test_a_repetition_penalty_matches_transformers(open_llm, tiny):
    prompt, llm = random_tokens(80), open_llm(kv_cache_dtype="float32")
    options = {"do_sample": False, "repetition_penalty": 1.8, "min_new_tokens": 30, "max_new_tokens": 30}
    expected = oracle(tiny).generate(torch.tensor([prompt]), **options)[0, 80:].tolist()
    params = SamplingParams(temperature=0, repetition_penalty=1.8, min_tokens=30, max_tokens=30)
    assert tokens_of(llm.generate([prompt], params)) == [expected] != tokens_of(llm.generate([prompt], greedy(30)))


def test_penalties_and_bias_act_on_the_output_but_not_on_log_probabilities(open_llm, tiny):
    prompt, bias = [3, 3, 9], {3: 6.0, 9: 5.0}
    params = greedy(25, presence_penalty=0.5, frequency_penalty=0.7, logit_bias=bias, logprobs=0)
    output = open_llm(kv_cache_dtype="float32").generate([prompt], params)[0].outputs[0]
    for step, raw in enumerate(oracle_logits(oracle(tiny), prompt + output.token_ids)[2:-1]):
        counts = [output.token_ids[:step].count(token) for token in range(VOCAB)]
        edited = [raw[t] + bias.get(t, 0) - 0.5 * (counts[t] > 0) - 0.7 * counts[t] for t in range(VOCAB)]
        token = output.token_ids[step]
        assert token == np.argmax(edited)
        assert output.logprobs[step] == {token: pytest.approx(raw.log_softmax(-1)[token].item(), abs=2e-4)}


@pytest.mark.parametrize(
    ("params", "tokens", "reason"),
    [
        ({}, 1, "stop"),
        ({"min_tokens": 3}, 4, "stop"),
        ({"ignore_eos": True}, 9, "length"),
        ({"ignore_eos": True, "stop_token_ids": [EOS]}, 1, "stop"),
    ],
)
def test_an_end_token_ends_the_output(open_llm, params, tokens, reason):
    (result,) = open_llm().generate("hi", SamplingParams(max_tokens=9, logit_bias={EOS: 100}, **params))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (tokens, reason)


@pytest.mark.parametrize("token", [20, 30])
def test_each_of_several_end_tokens_counts(open_llm, editable, token):
    edit_json(editable / "generation_config.json", eos_token_id=[20, 30])
    output = open_llm(editable).generate("hi", SamplingParams(max_tokens=5, logit_bias={token: 100}))[0].outputs[0]
    assert (output.token_ids, output.text, output.finish_reason) == ([token], "", "stop")


def test_an_output_with_no_limit_ends_at_the_context_length(open_llm):
    output = open_llm(max_model_len=20).generate([random_tokens(15)], greedy(None))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (5, "length")


def test_a_setting_left_at_none_is_the_models_own(open_llm, editable):
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}
    edit_json(editable / "generation_config.json", do_sample=True, **own)
    tuned, plain = open_llm(editable), open_llm()
    assert tuned.generate("hi", greedy(20, temperature=None, seed=3)) == plain.generate("hi", greedy(20, seed=3, **own))
    assert tuned.generate("hi", greedy(20, repetition_penalty=1)) == plain.generate("hi", greedy(20, temperature=None))


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_p": 1.1}, {"top_k": 1.5}, {"min_p": 2},
        {"max_tokens": 0}, {"max_tokens": True}, {"min_tokens": 5, "max_tokens": 4}, {"n": 0}, {"n": 10**9},
        {"stop": [""]}, {"stop": 3}, {"stop_token_ids": [-1]}, {"logprobs": -1}, {"presence_penalty": 3},
        {"repetition_penalty": 0}, {"logit_bias": {"1": 1}}, {"logit_bias": {1: float("inf")}}, {"seed": "1"},
    ],
    ids=str,
)  # fmt: skip
def test_an_impossible_parameter_is_refused_by_name(bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        SamplingParams(**bad)
