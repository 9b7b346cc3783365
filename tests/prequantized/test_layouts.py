"""Each layout, on checkpoints that need no tool but transformers."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.prequantized.comparing import (
    assert_cpu_is_as_close_as_with_our_own_int4,
    assert_runs_as,
    assert_same_weights,
)
from tests.support.mock_hub import NAME, hub_in_use
from tests.support.quantized_checkpoints import (
    CONFIGS,
    pack,
    read_all,
    save_float8,
    save_integers,
    save_mxfp4,
    write_all,
)
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_families import family_oracle, save_family
from tests.support.tiny_models import edit_json, oracle
from tokenplane_engine import build
from tokenplane_engine.checkpoints.prequantized.bit_fields import WIDTHS, unpack_signed
from tokenplane_engine.checkpoints.source import find_model
from tokenplane_engine.models.loading import read_model

DOWN = "model.layers.1.mlp.down_proj"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def gptq(tiny, tmp_path_factory):
    return save_integers(tiny, tmp_path_factory.mktemp("gptq"), "gptq")


@pytest.mark.parametrize("bits", WIDTHS)
def test_fields_of_any_width_are_unpacked(bits):
    for columns in (1, 31, 32, 75):
        fields = np.random.default_rng(columns).integers(2**bits, size=(3, columns))
        assert np.array_equal(unpack_signed(pack(fields, bits), bits, columns), fields - 2 ** (bits - 1))


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_integer_weights_keep_their_values_and_their_zero_points(method, tiny, tmp_path):
    quantized, floats = save_integers(tiny, tmp_path, method)
    format = assert_same_weights(quantized, floats)[f"{DOWN}.weight"].format
    assert (format.bits, format.zero_points, format.column_orders) == (4, True, method == "gptq")
    assert_runs_as(quantized, oracle(floats))


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "gpt2", *map(slow, ("phi3", "mixtral", "glm4", "gemma2", "olmoe", "qwen2_moe", "glm4_moe"))]
)
def test_a_reordered_model_of_another_family_stays_quantised(family, tmp_path):
    quantized, floats = save_integers(save_family(tmp_path / "source", family), tmp_path, "gptq")
    weights = read_model(quantized).weights()
    matrices = [name for name, weight in weights.items() if weight.is_matrix and ("_proj" in name or ".c_" in name)]
    assert matrices
    assert all(weights[name].format for name in matrices)
    assert_runs_as(quantized, oracle(floats))


def test_an_adapter_runs_on_top_and_in_a_built_engine(gptq, tmp_path):
    quantized, floats = gptq
    adapter = save_adapter(floats, tmp_path / "adapter")
    assert_runs_as(quantized, adapted(floats, adapter), lora=adapter)
    build(quantized, tmp_path / "engine")
    assert assert_same_weights(tmp_path / "engine", floats)[f"{DOWN}.weight"].format.column_orders == 1


def test_cpu_runs_it_with_rounded_activations(gptq):
    assert_cpu_is_as_close_as_with_our_own_int4(*gptq)


def test_an_old_autogptq_repository_has_its_own_file_names_and_needless_biases(gptq, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(gptq[0], tmp_path / "old")
    write_all(folder, read_all(folder) | {f"{DOWN}.bias": torch.zeros(96)})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    edit_json(folder / "config.json", "quantization_config")
    keys = {"bits": 4, "group_size": 32, "sym": False, "model_file_base_name": "gptq_model-4bit-32g"}
    (folder / "quantize_config.json").write_text(json.dumps(keys))
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(folder)
        downloaded = find_model(NAME)
    with caplog.at_level(logging.WARNING, "tokenplane"):
        assert_same_weights(downloaded, gptq[1])
    assert "not used" not in caplog.text


def test_an_old_awq_folder_has_other_keys(tiny, tmp_path):
    quantized, floats = save_integers(tiny, tmp_path, "awq")
    edit_json(quantized / "config.json", "quantization_config")
    (quantized / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32, "version": "GEMM"}')
    assert_same_weights(quantized, floats)


def test_symmetric_gptq_in_the_columns_own_order_needs_no_zero_points_and_no_order(gptq, tmp_path):
    folder = shutil.copytree(gptq[0], tmp_path / "model")
    tensors = read_all(folder)
    tensors[f"{DOWN}.qzeros"][:] = 0x77777777
    tensors[f"{DOWN}.g_idx"] = torch.arange(160, dtype=torch.int32) // 32
    write_all(folder, tensors)
    with_zeros = read_model(folder).tensors[f"{DOWN}.weight"].load()
    edit_json(folder / "config.json", quantization_config=CONFIGS["gptq"] | {"sym": True})
    found = read_model(folder).tensors
    assert found[f"{DOWN}.weight"].format.feature == "int4"
    assert np.array_equal(found[f"{DOWN}.weight"].load().dequantize(), with_zeros.dequantize())
    assert found["model.layers.0.mlp.down_proj.weight"].format.zero_points  # Its tensors overrule the key.


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smollm3", {}),
        ("smollm3", {"scale_fmt": "ue8m0"}),
        slow("mistral3/ministral3", {"weight_block_size": None}),
        slow("qwen3_moe", {}),
        slow("phi3", {"weight_block_size": None}),
        slow("deepseek_v3", {"weight_block_size": [16, 16]}),
    ],
)
def test_float8_runs_as_transformers_decodes_it(family, changes, tmp_path):
    folder = save_float8(save_family(tmp_path / "source", family), tmp_path / "fp8", **changes)
    tensors = read_model(folder).tensors
    matrices = [name for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight"))]
    assert all(tensors[name].format.float8 for name in matrices)
    assert_runs_as(folder, family_oracle(folder))


def test_float8_experts_may_be_tensors_of_three_axes(tmp_path):
    quantized = save_float8(save_family(tmp_path / "source", "granitemoe"), tmp_path / "fp8")
    tensors, floats = read_all(quantized), shutil.copytree(tmp_path / "source", tmp_path / "floats")
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        matrix = name.removesuffix("_scale_inv")
        parts = {"weight": tensors[matrix], "weight_scale_inv": tensors.pop(name)}
        tensors |= Fp8Dequantize(None).convert(parts, full_layer_name=matrix)
    write_all(floats, tensors)
    found = assert_same_weights(quantized, floats)
    assert found["model.layers.0.block_sparse_moe.experts.up_proj.weight"].format.float8


def test_mxfp4_experts_are_those_that_transformers_decodes(tmp_path):
    folder = save_mxfp4(save_family(tmp_path / "source", "gpt_oss"), tmp_path / "mxfp4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        quantization_config=transformers.Mxfp4Config(dequantize=True),
    )
    up = read_model(folder).tensors["model.layers.1.mlp.experts.up_proj.weight"]
    expected = model.model.layers[1].mlp.experts.gate_up_proj.detach()[..., 1::2].mT.flatten(0, 1)
    assert up.format.bits_per_weight == 4.5
    assert np.array_equal(up.load().dequantize(), expected.numpy())
    assert_runs_as(folder, model)
