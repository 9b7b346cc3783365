"""Adapters, beams and speculation through the engine on the emulated card, with fallbacks off."""

import copy

import numpy as np
import pytest
import torch

from tests.support import tiny_drafters as toy
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_models import greedy, oracle
from tokenplane_engine import LLM, SamplingParams

PROMPT = toy.sentences(1, 20, seed=7)[0].tolist()


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return toy.save_speaker(tmp_path_factory.mktemp("speaker"), 2, 40)


def open_llm(folder, **settings):
    return LLM(folder, backend="cuda", fallback=False, max_model_len=64, max_num_seqs=4, **settings)


def expected(model, output):
    """In float32, the log-probabilities at the output's positions and of its tokens. Then the error that is allowed:
    twice the worst that transformers itself makes there in bfloat16."""
    exact, rounded = (
        each(torch.tensor([PROMPT + list(output.token_ids)])).logits[0, len(PROMPT) - 1 : -1].detach().double()
        for each in (model, copy.deepcopy(model).bfloat16())
    )
    rows, noisy = exact.log_softmax(1).numpy(), rounded.log_softmax(1).numpy()
    return rows, rows[np.arange(len(rows)), output.token_ids], 2 * np.abs(noisy - rows).max()


def reported(output):
    return [row[token] for row, token in zip(output.logprobs, output.token_ids, strict=True)]


def test_a_batch_of_two_adapters_and_none_gives_pefts_results(gpu, speaker, tmp_path):
    first, second = (save_adapter(speaker, tmp_path / str(rank), rank, strength=0.3, r=rank) for rank in (8, 3))
    with open_llm(speaker, max_lora_rank=8) as llm:
        results = llm.generate([PROMPT] * 3, greedy(4, logprobs=0), lora=[first, None, second])
    base = oracle(speaker)
    for result, folder in zip(results, (first, None, second), strict=True):
        (output,) = result.outputs
        _, wanted, slack = expected(adapted(speaker, folder) if folder else base, output)
        np.testing.assert_allclose(reported(output), wanted, atol=slack)
        assert not folder or np.abs(expected(base, output)[1] - wanted).max() > 2 * slack


def test_each_beam_reads_its_own_history(gpu, speaker):
    with open_llm(speaker) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(beam_width=3, max_tokens=5, ignore_eos=True, logprobs=0))
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    for output in result.outputs:
        _, wanted, slack = expected(oracle(speaker), output)
        np.testing.assert_allclose(reported(output), wanted, atol=slack)


def test_a_tree_of_drafts_gives_greedy_tokens_in_fewer_steps(gpu, speaker, tmp_path):
    model = oracle(speaker)
    torch.manual_seed(0)
    heads = toy.train(toy.Medusa(), model)
    with open_llm(speaker, speculative={"method": "medusa", "model": toy.save(heads, tmp_path, heads.config)}) as llm:
        (result,) = llm.generate([PROMPT], greedy(24))
        assert llm.stats().steps < 24
    rows, chosen, slack = expected(model, result.outputs[0])
    assert (rows.max(axis=1) - chosen).max() <= slack
