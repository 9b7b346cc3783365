"""SmolLM2-135M, quantised by the real tools with a few lines of text, against those tools' own decoding of it."""

import numpy as np
import pytest
import transformers

from tests.prequantized.cases import awq, compressed, gptq, made, run_tools
from tests.prequantized.comparing import assert_same_weights, errors, logprobs
from tests.support.paths import ROOT
from tests.support.tiny_models import SMOLLM, greedy, oracle
from tokenplane_engine import LLM
from tokenplane_engine.checkpoints.source import find_model

pytestmark = [pytest.mark.slow, pytest.mark.own_target, pytest.mark.timeout(3600)]

CASES = {
    "awq": awq(64, apply_clip=False),
    "gptq": gptq(group_size=128, desc_act=True),  # A row of 576 ends in half a group.
    "fp8": compressed({}, scheme="FP8_BLOCK"),
}


@pytest.fixture(scope="module")
def ids():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)((ROOT / "tests/data/passage.txt").read_text()).input_ids


@pytest.fixture(scope="module")
def root(ids, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    run_tools(folder, CASES, {"llama": find_model(SMOLLM)}, [ids[300:556]])
    return folder


@pytest.fixture(scope="module")
def cost_of_rounded_activations(ids):
    """cpu rounds them under integer weights. This is how far that takes our own int4 from the reference backend."""
    on_cpu, exact = (logprobs(SMOLLM, name, ids[:256], 5, quantization="int4")[1] for name in ("cpu", "reference"))
    print(f"int4: mean {np.abs(on_cpu - exact).mean():.5f}")
    return np.abs(on_cpu - exact).mean()


@pytest.mark.parametrize("name", CASES)
def test_it_has_the_tools_weights_and_log_probabilities(name, root, ids, cost_of_rounded_activations):
    quantized, floats = made(root, name)
    tensors = assert_same_weights(quantized, floats)
    in_memory = sum(tensor.nbytes for tensor in set(tensors.values()))
    on_disk = sum(path.stat().st_size for path in quantized.glob("*.safetensors"))
    model = oracle(floats)
    exact, on_cpu = (errors(quantized, model, backend, ids[:256], count=5) for backend in ("reference", "cpu"))
    print(f"{name}: {in_memory / 1e6:.1f} MB from {on_disk / 1e6:.1f} MB")
    print(f"reference: worst {exact.max():.5f}; cpu: worst {on_cpu.max():.5f}, mean {on_cpu.mean():.5f}")
    assert in_memory < 1.15 * on_disk
    assert exact.max() < 1e-3
    assert on_cpu.mean() < 1.5 * cost_of_rounded_activations


@pytest.mark.parametrize("name", CASES)
def test_it_answers_with_the_default_settings(name, root):
    with LLM(made(root, name)[0], backend="cpu") as llm:
        (result,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], greedy(12))
    assert "Paris" in result.outputs[0].text
