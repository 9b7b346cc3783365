"""Tiny vision towers beside a decoder's traces, with no fallback, against the reference backend in float32."""

import os
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.support.paths import ROOT
from tokenplane_engine import LLM, SamplingParams

pytestmark = pytest.mark.slow

FAMILIES = ("qwen3_vl", "idefics3")
BYTES = 256


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    command = [os.environ["CPU_PYTHON"], "-m", "tests.plugins.ttnn.picture_models", root, *FAMILIES]
    subprocess.run(command, cwd=ROOT, check=True)
    return root


def answer(llm, height, width, seed):
    """The log-probabilities of the bytes, before each of three tokens that a bias forces."""
    picture = Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))
    messages = [{"role": "user", "content": [{"type": "image_pil", "image_pil": picture}]}]
    params = SamplingParams(temperature=0, max_tokens=3, logit_bias={65: 100}, logprobs=BYTES)
    (result,) = llm.chat(messages, params)
    return [dict(row) for row in result.outputs[0].logprobs]


def difference(first, second):
    pairs = zip(first, second, strict=True)
    return np.mean([abs(one[token] - other[token]) for one, other in pairs for token in one.keys() & other.keys()])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_sees_pictures_and_a_later_one_of_a_known_size_costs_no_capture(ttnn, open_llm, models, family):
    pictures = [(40, 56, 0), (16, 24, 1), (40, 56, 2)]
    with open_llm(models / family, max_num_seqs=1, max_num_batched_tokens=64, trace="all") as llm:
        found = [answer(llm, *picture) for picture in pictures[:2]]
        answer(llm, 40, 56, seed=3)  # The second size has compiled programs, so the traces are captured again.
        ttnn.calls.clear()
        found.append(answer(llm, *pictures[2]))
        assert ttnn.calls["transformer.scaled_dot_product_attention"]
        assert ttnn.calls["execute_trace"] >= 2
        assert not ttnn.calls["begin_trace_capture"]
    with LLM(models / family, backend="reference") as llm:
        expected = [answer(llm, *picture) for picture in pictures]
    errors, between_pictures = list(map(difference, found, expected)), difference(expected[0], expected[2])
    print(f"{family}: errors of {np.round(errors, 3)}, and {between_pictures:.3f} between two pictures")
    assert max(errors) < between_pictures / 4
