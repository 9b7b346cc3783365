"""A tiny random model of each family, against transformers. This environment has none, so the main one runs it."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.paths import ROOT
from tokenplane_engine import SamplingParams

VOCABULARY = 258
IDS = np.random.default_rng(0).integers(256, size=72).tolist()  # Two chunks.
DECODED = [42, 45, 48, 55, 63, 64, 71]
"""The positions that are also computed by a decode step."""

NATIVE = (
    "gemma3_text", "gemma4_text", "gemma4_text/experts", "gpt2", "gpt_oss", "granite", "granitemoe",
    "granitemoehybrid/dense", "granitemoeshared", "ministral3", "mixtral", "olmo2", "olmo3", "olmoe", "phi3",
    "qwen2_moe", "qwen3_moe", "smollm3",
)  # fmt: skip
PARTLY_ROTATED = ("deepseek_v3", "deepseek_v3/plain_queries", "glm", "glm4", "glm4_moe", "phi3/longrope")
FALLBACKS = {
    **dict.fromkeys((*NATIVE, *PARTLY_ROTATED, "granitemoehybrid"), ()),
    "gemma2": ("PagedAttention",),
    # The recurrent layers of these tiny models have norms that are not whole tiles.
    **dict.fromkeys(("nemotron_h/experts", "nemotron_h/latent", "qwen3_5_moe_text", "qwen3_next"), ("RmsNorm",)),
}
QUICK = ("gpt_oss", "deepseek_v3")


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    """A folder with the models of the selected tests. One process makes them all, since torch is slow to import."""
    root = tmp_path_factory.mktemp("families")
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    command = [os.environ["CPU_PYTHON"], "-m", "tests.plugins.ttnn.family_models", root]
    subprocess.run([*command, *map(json.dumps, (names, IDS, DECODED))], cwd=ROOT, check=True)
    return root


def decode_step(llm, position):
    """The log-probabilities after `IDS[position]`, which a bias forces as the first new token."""
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={IDS[position]: 100}, logprobs=VOCABULARY)
    (result,) = llm.generate([IDS[:position]], params)
    return result.outputs[0].logprobs[1]


def as_array(rows):
    return np.array([[row[token] for token in range(VOCABULARY)] for row in rows])


def typical_error(found, exact):
    """The median over positions: in bfloat16 a router's near-tie may fall either way, and changes a few of them."""
    return np.median(np.abs(found - exact).mean(axis=1))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FALLBACKS]
)
def test_its_error_is_within_twice_that_of_transformers_in_bfloat16(ttnn, open_llm, models, name, caplog):
    folder = models / name.replace("/", "-")
    with open_llm(folder, fallback=True, max_num_seqs=1, max_num_batched_tokens=64, trace="all") as llm:
        decoded = [decode_step(llm, position) for position in DECODED]
        assert ttnn.calls["execute_trace"] >= len(DECODED)
        (result,) = llm.generate([IDS], SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=VOCABULARY))
        assert llm.device.fallbacks.keys() == set(FALLBACKS[name])
    assert all(f"this {kernel} kernel" in caplog.text for kernel in FALLBACKS[name])

    expected = np.load(folder / "expected.npz")
    exact, at_decoded = expected["float32"][:-1], expected["float32"][DECODED]
    prefill = typical_error(as_array(result.prompt_logprobs[1:]), exact)
    prefill /= typical_error(expected["bfloat16"][:-1], exact)
    # Decode attention has only a fast exponential for so few heads, so transformers is given one too.
    decode = typical_error(as_array(decoded), at_decoded)
    decode /= typical_error(expected["fast_exponential"][DECODED], at_decoded)
    print(f"{name}: {prefill:.2f} times the error of transformers in prefill, and {decode:.2f} times in decode")
    assert prefill < 2
    assert decode < 2
