"""Embedding models and a reranker under the engine, with no fallback, against the reference backend in float32."""

import numpy as np
import pytest

from tests.plugins.ttnn.test_engine import PROMPTS
from tests.support.paths import ROOT
from tokenplane_engine import LLM

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGE = (ROOT / "tests/data/passage.txt").read_text(encoding="utf-8")
TEXTS = ["Berlin has about 3.7 million inhabitants.", "Berlin is known for its museums.", "Cats purr.", PASSAGE[:900]]


def embeddings(llm, inputs):
    return np.array([result.outputs.embedding for result in llm.embed(inputs)])


def smallest_cosine(found, expected):
    return ((found * expected).sum(axis=1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)).min()


def on_reference(model, use, **settings):
    with LLM(model, backend="reference", **settings) as llm:
        return use(llm)


@pytest.mark.slow
def test_minilm_embeds_as_in_float32(ttnn):
    """Prints the manual's figure. The last text is longer than a step."""
    with LLM(MINILM, backend="ttnn", fallback=False, max_num_batched_tokens=128) as llm:
        found = embeddings(llm, TEXTS)
    cosine = smallest_cosine(found, on_reference(MINILM, lambda llm: embeddings(llm, TEXTS)))
    print(f"the smallest cosine is {cosine:.5f}")
    assert cosine > 0.999


@pytest.mark.slow
def test_a_cross_encoder_scores_as_in_float32(ttnn):
    def scores(llm):
        return np.array([result.outputs.score for result in llm.score("How many people live in Berlin?", TEXTS)])

    with LLM(CROSS_ENCODER, backend="ttnn", fallback=False, max_num_batched_tokens=128) as llm:
        found = scores(llm)
    expected = on_reference(CROSS_ENCODER, scores)
    print(f"logits of {expected.round(2)} are off by at most {np.abs(found - expected).max():.3f}")
    np.testing.assert_allclose(found, expected, atol=0.2)  # Near 10, bfloat16 has steps of 1 / 16.


def test_a_decoder_embeds_with_every_step_replayed(ttnn, tiny):
    inputs = [PROMPTS[1], PROMPTS[3], PROMPTS[2], PROMPTS[3]]
    with LLM(tiny.folder, backend="ttnn", fallback=False, runner="pooling", max_num_batched_tokens=64) as llm:
        ttnn.calls.clear()
        found = embeddings(llm, inputs)
        assert ttnn.calls["execute_trace"] == llm.stats().steps == 3
        assert ttnn.calls.keys() == {"copy_host_to_device_tensor", "execute_trace", "from_device"}
    expected = on_reference(tiny.folder, lambda llm: embeddings(llm, inputs), runner="pooling")
    assert smallest_cosine(found, expected) > 0.999
