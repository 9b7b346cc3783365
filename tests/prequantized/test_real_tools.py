"""Tiny checkpoints from AutoAWQ, GPTQModel and LLM Compressor, against those tools' own decoding of them."""

import shutil

import pytest

from tests.prequantized.cases import CASES, made, make_tiny
from tests.prequantized.comparing import (
    assert_cpu_is_as_close_as_with_our_own_int4,
    assert_runs_as,
    assert_same_weights,
)
from tests.support.quantized_checkpoints import read_all, write_all
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_models import edit_json, oracle
from tokenplane_engine import build
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.models.loading import read_model

pytestmark = [pytest.mark.slow, pytest.mark.own_target, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    make_tiny(folder, CASES)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_exactly_the_tools_and_stay_quantised(name, root):
    quantized, floats = made(root, name)
    tensors = assert_same_weights(quantized, floats)
    last = [tensor for key, tensor in tensors.items() if key.endswith(("down_proj.weight", "mlp.c_proj.weight"))][-1]
    assert {field: getattr(last.format, field) for field in CASES[name].expected} == CASES[name].expected
    assert bool(tensors[HEAD].format) == (name in ("gptq-lm_head", "embedding"))
    in_memory = sum(tensor.nbytes for tensor in set(tensors.values()))
    on_disk = sum(path.stat().st_size for path in quantized.glob("*.safetensors"))
    assert in_memory < 1.15 * on_disk


@pytest.mark.parametrize("name", CASES)
def test_it_runs_as_the_decoded_model_does(name, root):
    quantized, floats = made(root, name)
    assert_runs_as(quantized, oracle(floats))
    assert_cpu_is_as_close_as_with_our_own_int4(quantized, floats)


@pytest.mark.parametrize("name", CASES)
def test_an_engine_that_is_built_from_it_has_the_same_weights(name, root, tmp_path):
    quantized, floats = made(root, name)
    build(quantized, tmp_path / "engine")
    built = assert_same_weights(tmp_path / "engine", floats)
    assert {key: one.format for key, one in built.items()} == {
        key: one.format for key, one in read_model(quantized).tensors.items()
    }


@pytest.mark.parametrize("name", ["awq", "gptq-phi3", "gptq-desc_act", "fp8-partial_blocks", "nvfp4"])
def test_an_adapter_runs_on_top(name, root, tmp_path):
    quantized, floats = made(root, name)
    adapter = save_adapter(floats, tmp_path, target_modules="all-linear")
    assert_runs_as(quantized, adapted(floats, adapter), lora=adapter)


@pytest.mark.parametrize(
    ("name", "keys", "scale"),
    [
        (
            "fp8-partial_blocks",
            {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
            "weight_scale_inv",
        ),
        ("fp8-channel", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale"),
        ("old-fp8", {"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale"),
    ],
)
def test_the_same_tensors_under_the_names_of_the_other_fp8_methods(name, keys, scale, root, tmp_path):
    """DeepSeek's, FBGEMM's and AutoFP8's own quantisers need a GPU."""
    quantized, floats = made(root, name)
    folder = shutil.copytree(quantized, tmp_path / "model")
    write_all(folder, {key.replace("weight_scale", scale): one for key, one in read_all(folder).items()})
    edit_json(folder / "config.json", quantization_config=keys)
    assert_same_weights(folder, floats)
