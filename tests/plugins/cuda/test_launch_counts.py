"""The launches of a layer, in the traced steps of a real engine."""

import pytest

from tests.support.tiny_models import greedy, random_tokens, save_model
from tokenplane_engine import LLM

slow = pytest.mark.slow
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}


def launches_of_a_layer(launches):
    """For each step, the names from its second layer's attention up to its third's."""
    names = [launch.name for launch in launches]
    starts = [index for index, name in enumerate(names) if name.startswith("attend")]
    return [names[second:third] for second, third in zip(starts[1::3], starts[2::3], strict=True)]


@pytest.mark.parametrize(
    ("family", "capability", "dtype", "quantization", "launches"),
    [
        ("llama", 90, "bfloat16", None, 5),
        ("qwen2", 80, "bfloat16", "int4", 5),
        ("qwen3", 90, "bfloat16", None, 6),
        pytest.param("llama", 80, "float16", "int8", 5, marks=slow),
        pytest.param("phi3", 90, "float16", None, 5, marks=slow),
    ],
)
def test_a_layer_takes_at_most_six(plug, tmp_path, family, capability, dtype, quantization, launches):
    gpu = plug(capability=capability)
    assert_launches(gpu, tmp_path, family, launches, backend_options={"dtype": dtype}, quantization=quantization)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3", marks=slow)])
def test_a_layer_with_an_int8_cache_takes_six(plug, tmp_path, family):
    assert_launches(plug(), tmp_path, family, 6, kv_cache_dtype="int8")


def assert_launches(gpu, tmp_path, family, launches, **settings):
    folder = save_model(tmp_path, family, **SIZES, head_dim=64, num_hidden_layers=3, pad_token_id=0)
    with LLM(folder, backend="cuda", fallback=False, trace="all", max_model_len=32, max_num_seqs=20, **settings) as llm:
        for prompts in ([random_tokens(20)], [[token] * 7 for token in range(20)]):
            llm.generate(prompts, greedy(2))  # It captures the steps.
            gpu.kernels_run.clear()
            llm.generate([prompt[::-1] for prompt in prompts], greedy(2))
            layers = launches_of_a_layer(gpu.kernels_run)
            assert [len(layer) for layer in layers] == [launches] * 2, layers  # A prefill, and a decode step.
