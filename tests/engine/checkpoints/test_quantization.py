"""Weights rounded at load."""

import numpy as np
import pytest
import torch

from tests.support.stand_ins import Recorder
from tests.support.tiny_models import engine_logprobs, oracle, oracle_logprobs, random_tokens, save_model
from tokenplane import QuantFormat, quantize


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scale", [1e-2, 1.0, 3e3])
def test_rounding_moves_a_weight_by_at_most_one_step(bits, scale):
    matrix = (np.random.default_rng(0).standard_t(4, (700, 256)) * scale).astype(np.float32)
    matrix[0, :32] = 0
    errors = np.abs(quantize(matrix, QuantFormat(bits=bits, group_size=32)).dequantize() - matrix).reshape(-1, 32)
    steps = np.abs(matrix).reshape(-1, 32).max(axis=1, keepdims=True) / 2 ** (bits - 1)
    assert (errors <= 1.1 * steps).all()
    assert errors.mean() < 0.26 * steps.mean()  # Rounding to nearest averages a quarter of a step.


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantised_model_is_transformers_over_the_rounded_weights(open_llm, tmp_path, backend, quantization):
    folder, recorder = save_model(tmp_path, "qwen2", intermediate_size=192, tie_word_embeddings=True), Recorder()
    settings = {"backend": backend, "kv_cache_dtype": "float32", "fallback": False}
    llm, model = open_llm(folder, quantization=quantization, extensions=[recorder], **settings), oracle(folder)
    formats = {spec.name: spec.quantization for spec in recorder.of("allocate")}
    for name, tensor in model.named_parameters():
        if tensor.ndim == 2:
            assert formats[name].feature == ("int8" if "embed" in name else quantization)
            tensor.data = torch.tensor(quantize(tensor.detach().numpy(), formats[name]).dequantize())
    ids = random_tokens(60)
    expected = oracle_logprobs(model, ids)
    allowed = 3e-3
    if bits := llm.device.capabilities.quantized_activation_bits:
        # A backend that rounds its inputs may be no further off than transformers is with inputs rounded so.
        for module in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], bits))
        allowed = np.abs(oracle_logprobs(model, ids) - expected).max()
    np.testing.assert_allclose(engine_logprobs(llm, ids), expected, atol=allowed)


def rounded(x, bits):
    groups = x.unflatten(-1, (-1, 32))
    step = groups.abs().amax(-1, keepdim=True) / 2 ** (bits - 1)
    return ((groups / step).round() * step).flatten(-2)


def test_a_matrix_that_no_group_divides_keeps_its_width_and_says_so(open_llm, tmp_path, caplog):
    recorder = Recorder()
    open_llm(save_model(tmp_path, intermediate_size=50), quantization="int8", extensions=[recorder])
    kept = [spec.name for spec in recorder.of("allocate") if spec.purpose.value == "weight" and not spec.quantization]
    assert kept == [f"model.layers.{layer}.mlp.down_proj.weight" for layer in range(2)]
    assert "not quantised" in caplog.text
