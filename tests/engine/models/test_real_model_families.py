"""Trained models of other families than Llama, against transformers in float32 over 700 tokens."""

from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers

from tests.support.paths import ROOT
from tests.support.tiny_models import greedy, oracle, oracle_logprobs
from tokenplane import hookimpl, kernels
from tokenplane_engine import LLM

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEAR_TIE = 0.005
"""In a router's logits. The usual gap between the last expert that is chosen and the next is over ten times that."""


def passage(name):
    text = (ROOT / "tests/data/passage.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(2 * text).input_ids[
        :701
    ]  # Once is a token short for SmolLM3.
    assert len(ids) == 701
    return ids


def prompt_logprobs(name, ids, **settings):
    """For each position after the first, those of the five likeliest tokens and of the passage's own."""
    with LLM(name, backend="cpu", fallback=False, max_model_len=1024, **settings) as llm:
        return llm.generate([ids], greedy(1, prompt_logprobs=5))[0].prompt_logprobs[1:]


def errors(rows, ids, expected):
    """The largest error of any token in `rows`, and the mean error of the passage's own tokens."""
    worst = max(abs(value - expected[at, token]) for at, row in enumerate(rows) for token, value in row.items())
    mean = np.mean([abs(row[ids[at + 1]] - expected[at, ids[at + 1]]) for at, row in enumerate(rows)])
    print(f"worst {worst:.5f}, mean {mean:.6f}")
    return worst, mean


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM3-3B"])
def test_a_dense_model_matches(name):
    ids = passage(name)
    expected = oracle_logprobs(oracle(name), ids)
    worst, mean = errors(prompt_logprobs(name, ids), ids, expected)
    assert worst < 0.03
    assert mean < 0.002


class RouterLogits:
    """Keeps what each layer's router gave, in an engine that launches its kernels one by one."""

    contract_version = 2

    def __init__(self):
        self.by_layer = defaultdict(list)

    @hookimpl(wrapper=True)
    def launch(self, kernel):
        if isinstance(kernel, kernels.Experts):
            read = kernel.x.device.read
            self.by_layer[kernel.label].append(read(kernel.routing.logits)[: read(kernel.live)[0]])
        return (yield)


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache_dtype", [None, "float32"])
def test_granites_experts_match_but_for_near_ties(kv_cache_dtype):
    """transformers is made to choose the engine's experts. Where it would have chosen others, they were a near-tie."""
    ids, model, ours = passage(GRANITE), oracle(GRANITE), RouterLogits()
    rows = prompt_logprobs(GRANITE, ids, kv_cache_dtype=kv_cache_dtype, trace="none", extensions=[ours])
    errors(rows, ids, oracle_logprobs(model, ids))  # Printed, for the manual.

    top_k, gaps, overruled = model.config.num_experts_per_tok, [], []

    def choosing(experts):
        def replace(_router, _inputs, outputs):
            logits = outputs[0]
            ranked = logits.sort(descending=True).values
            gaps.extend((ranked[:, top_k - 1] - ranked[:, top_k]).tolist())
            chosen = logits.gather(1, experts)
            behind = logits.scatter(1, experts, -torch.inf).amax(1) - chosen.amin(1)
            overruled.extend(behind[behind > 0].tolist())
            return logits, chosen.softmax(-1), experts

        return replace

    for layer, logits in zip(model.model.layers, ours.by_layer.values(), strict=True):
        experts = torch.tensor(np.concatenate(logits)).topk(top_k).indices
        layer.block_sparse_moe.router.register_forward_hook(choosing(experts))
    worst, mean = errors(rows, ids, oracle_logprobs(model, ids))
    widest = max(overruled, default=0)
    print(f"{len(overruled)} of {len(gaps)} choices differ, by at most {widest:.5f}; usual gap {np.median(gaps):.3f}")
    assert worst < 0.03
    assert mean < 0.002
    assert widest < NEAR_TIE
