"""Real ttnn accepts every call of the models that a card is bought for, in the default shapes. No value is computed."""

import pytest

import tokenplane as tp
from tests.plugins.ttnn.large_models import MODELS, check_whole_model, programs_of_a_step, serve


@pytest.mark.slow
def test_one_layer_of_llama_8b(ttnn, open_model):
    with open_model("Llama-3.1-8B", 1, backend_options={"weight_dtype": "bfloat8_b"}, num_blocks=4096) as llm:
        serve(ttnn, llm)


@pytest.mark.parametrize(
    ("name", "per_layer"),
    [
        ("Llama-3.1-8B", 17),
        pytest.param("Qwen3-8B", 23, marks=pytest.mark.slow),
        pytest.param("SmolLM2-135M", 17, marks=pytest.mark.slow),
    ],
)
def test_the_programs_of_a_decode_step(ttnn, open_model, name, per_layer):
    for layer, rest in programs_of_a_step(ttnn, open_model, name).values():
        assert layer.total() == per_layer, layer
        assert rest.total() <= 24, rest


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name != "Llama-3.3-70B"])
def test_a_whole_model_fits_and_runs(ttnn, open_model, chip, name):
    options = {"activation_memory": "l1"}
    if MODELS[name][2] > 2048 or name == "OLMoE-1B-7B":
        options = dict.fromkeys(("weight_dtype", "kv_dtype"), "bfloat8_b" if chip == "wormhole" else "bfloat16")
    check_whole_model(ttnn, open_model, name, backend_options=options, l2_policy="activations")


def test_a_model_that_does_not_fit_is_told_of_bfloat8_b(open_model):
    with pytest.raises(tp.OutOfMemoryError, match="weight_dtype=bfloat8_b"):
        open_model("Llama-3.1-8B", 80)
