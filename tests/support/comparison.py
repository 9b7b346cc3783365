"""Compares the engine's log-probabilities with transformers'."""

import numpy as np

from tests.support.tiny_models import engine_logprobs, oracle, oracle_logprobs, random_tokens


def assert_matches(open_llm, folder, **settings):
    ids = random_tokens(90)
    llm = open_llm(folder, kv_cache_dtype="float32", fallback=False, **settings)
    np.testing.assert_allclose(engine_logprobs(llm, ids), oracle_logprobs(oracle(folder), ids), atol=2e-4)
