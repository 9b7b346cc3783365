"""Compares a quantised checkpoint with the same weights as floats."""

import numpy as np

from tests.support.tiny_models import greedy, oracle_logprobs, random_tokens
from tokenplane import LoraCacheConfig
from tokenplane_engine import LLM
from tokenplane_engine.models.loading import read_model

IDS = random_tokens(40)


def assert_same_weights(quantized, floats):
    """Return the quantised checkpoint's tensors."""
    ours, theirs = read_model(quantized).tensors, read_model(floats).tensors
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        found, expected = tensor.widened().load(), theirs[name].load()
        assert np.array_equal(found.astype(np.float32), expected.astype(np.float32)), name
    return ours


def logprobs(folder, backend, ids, count, *, lora=None, **settings):
    """Return the `count` likeliest tokens after each of `ids` but the last, and their log-probabilities."""
    if lora:
        settings |= {"max_lora_rank": 8, "lora_cache": LoraCacheConfig(dtype="float32")}
    with LLM(folder, backend=backend, kv_cache_dtype="float32", fallback=False, **settings) as llm:
        (result,) = llm.generate([ids], greedy(1, prompt_logprobs=count), lora=lora)
    rows = [sorted(row.items(), key=lambda item: -item[1])[:count] for row in result.prompt_logprobs[1:]]
    return np.array(rows)[..., 0].astype(int), np.array(rows)[..., 1]


def errors(folder, model, backend="reference", ids=IDS, count=200, **settings):
    """Return how far each of the likeliest log-probabilities is from that of transformers' `model`."""
    tokens, found = logprobs(folder, backend, ids, count, **settings)
    return np.abs(found - np.take_along_axis(oracle_logprobs(model, ids)[:-1], tokens, axis=1))


def assert_runs_as(folder, model, **settings):
    assert errors(folder, model, **settings).max() < 2e-4


def assert_cpu_is_as_close_as_with_our_own_int4(quantized, floats):
    """cpu rounds the activations under integer weights. That must cost no more here than it does there."""

    def from_reference(folder, **settings):
        on_cpu = logprobs(folder, "cpu", IDS, 200, threads=1, **settings)[1]
        return np.abs(on_cpu - logprobs(folder, "reference", IDS, 200, **settings)[1]).mean()

    assert from_reference(quantized) < 1.5 * from_reference(floats, quantization="int4")
