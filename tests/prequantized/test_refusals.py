"""What is not honoured, or is damaged, is refused by name."""

import json
import shutil

import pytest
import torch

from tests.support.quantized_checkpoints import CONFIGS, read_all, save_float8, save_integers, save_mxfp4, write_all
from tests.support.tiny_families import save_family
from tests.support.tiny_models import edit_json
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.models.description import describe_model
from tokenplane_engine.models.loading import read_model

DOWN = "model.layers.1.mlp.down_proj"
AWQ, GPTQ, COMPRESSED, FP8 = (CONFIGS[method] for method in ("awq", "gptq", "compressed-tensors", "fp8"))


def with_weights(**changes):
    weights = COMPRESSED["config_groups"]["group_0"]["weights"] | changes
    return COMPRESSED | {"config_groups": {"group_0": {"weights": weights}}}


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    folders = {
        method: save_integers(tiny, root / method, method)[0] for method in ("awq", "gptq", "compressed-tensors")
    }
    folders["mxfp4"] = save_mxfp4(save_family(root / "gpt_oss", "gpt_oss"), root / "mxfp4")
    return folders | {"fp8": save_float8(tiny, root / "fp8")}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported.*awq or gptq"),
        ({"quant_method": "modelopt"}, "'modelopt'"),
        ({"load_in_4bit": True}, "no quant_method"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'"),
        (AWQ | {"version": "marlin"}, "version 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "backend llm-awq"),
        (AWQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "differ"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "EoRA"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 5}}}, "bits 5"),
        (GPTQ | {"dynamic": {str(size): {"group_size": size} for size in range(1, 99)}}, "limit is 64"),
        (GPTQ | {"bits": 3, "meta": {"quantizer": ["gptqmodel:5.8.0"]}}, r"gptqmodel:5\.8"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        (COMPRESSED | {"format": "marlin-24"}, "format 'marlin-24'"),
        (COMPRESSED | {"format": "dense"}, "format 'dense'"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (with_weights(type="codebook"), "group_0.*type 'codebook'"),
        (with_weights(num_bits=7), "num_bits 7"),
        (with_weights(strategy="attn_head"), "strategy 'attn_head'"),
        (with_weights(dynamic=True), "dynamic"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_from_the_configuration_alone(keys, named):
    with pytest.raises(UnsupportedError, match=f"quantization_config: .*{named}"):
        describe_model({"model_type": "llama", "quantization_config": keys})


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (GPTQ | {"group_size": 0}, "group_size cannot be 0"),
        (GPTQ | {"bits": "4"}, "bits cannot be '4': Expected `int`"),
        (GPTQ | {"sym": "no"}, "sym cannot be 'no'"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size cannot be \[128\]"),
        ("gptq", "quantization_config cannot be 'gptq'"),
    ],
)
def test_an_invalid_setting_is_named(keys, named):
    with pytest.raises(InvalidInputError, match=named):
        describe_model({"model_type": "llama", "quantization_config": keys})


def test_mlx_is_refused():
    keys = {"group_size": 64, "bits": 4}
    with pytest.raises(UnsupportedError, match="MLX"):
        describe_model({"model_type": "llama", "quantization": keys, "quantization_config": keys})


@pytest.mark.parametrize("method", ["eagle3", "medusa"])
def test_a_quantised_drafter_is_refused(method, sound, open_llm):
    with pytest.raises(UnsupportedError, match=r"drafter is pre-quantised \(gptq\)"):
        open_llm(speculative={"method": method, "model": sound["gptq"]})


def first_is(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value
        return tensor

    return change


def damaged(sound, folder, name, change):
    """`change` gives the new tensor, or None to remove it."""
    tensors = read_all(shutil.copytree(sound, folder))
    tensors[name] = change(tensors.get(name))
    write_all(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    return folder


@pytest.mark.parametrize(
    ("method", "name", "change", "named"),
    [
        ("gptq", f"{DOWN}.scales", lambda _: None, "has no tensor .*scales"),
        ("gptq", f"{DOWN}.scales", lambda old: old[:-1], r"scales \[4, 96\].* fit no scheme"),
        ("gptq", f"{DOWN}.qweight", lambda old: old.float(), "qweight is F32, and must be I32"),
        ("gptq", f"{DOWN}.qweight", lambda old: old[:0], r"cannot have the shape \[0, 96\]"),
        ("gptq", f"{DOWN}.qweight", lambda _: None, "may change its weights"),
        ("gptq", f"{DOWN}.g_idx", lambda _: None, "no tensor .*g_idx, which desc_act calls for"),
        ("gptq", f"{DOWN}.g_idx", first_is(5), "g_idx must hold groups from 0 to 4"),
        ("gptq", f"{DOWN}.g_idx", first_is(-1), "g_idx must hold groups from 0 to 4"),
        ("gptq", f"{DOWN}.g_idx", lambda old: old // 2, "groups of unequal sizes"),
        ("gptq", f"{DOWN}.weight", lambda _: torch.zeros(96, 160), "both as floats and quantised"),
        ("awq", f"{DOWN}.qzeros", lambda old: old.T, "fit no scheme"),
        ("awq", "model.layers.1.mlp.act.scales", lambda _: torch.ones(160), "act.scales may change"),
        ("awq", f"{DOWN}.pre_quant_scale", lambda _: torch.ones(160), "pre_quant_scale may change"),
        ("compressed-tensors", f"{DOWN}.weight_zero_point", lambda _: None, "has no tensor .*zero_point"),
        ("compressed-tensors", f"{DOWN}.weight_zero_point", lambda old: old[1:], "does not fit its scales"),
        ("compressed-tensors", f"{DOWN}.weight_shape", first_is(2**40), "fit no scheme"),
        ("compressed-tensors", f"{DOWN}.weight_shape", first_is(-96), "two positive integers"),
        ("fp8", f"{DOWN}.weight_scale_inv", lambda _: None, "has no tensor .*weight_scale"),
        ("fp8", f"{DOWN}.weight_scale_inv", lambda old: old.T, "fit no scheme"),
        ("fp8", f"{DOWN}.weight", lambda old: old.to(torch.float8_e5m2), "is F8_E5M2"),
        ("fp8", f"{DOWN}.weight", lambda old: old.float(), "weight_scale_inv may change"),
        ("mxfp4", "model.layers.1.mlp.experts.down_proj_scales", lambda old: old[..., 1:], "one scale for every 32"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_before_any_matrix_is_read(method, name, change, named, sound, tmp_path):
    folder = damaged(sound[method], tmp_path / "model", name, change)
    with pytest.raises(TokenplaneError, match=named):
        read_model(folder)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("fp8", f"{DOWN}.weight", 0x7F),
        ("fp8", f"{DOWN}.weight_scale_inv", float("inf")),
        ("awq", f"{DOWN}.scales", float("nan")),
        ("mxfp4", "model.layers.1.mlp.experts.down_proj_scales", 255),
    ],
)
def test_a_number_that_is_not_finite_is_refused_as_it_is_read(method, name, value, sound, tmp_path, open_llm):
    folder = damaged(sound[method], tmp_path / "model", name, first_is(value))
    with pytest.raises(InvalidInputError, match=r"layers\.1\.mlp.*down_proj.*NaN"):
        open_llm(folder)


@pytest.mark.parametrize("method", CONFIGS)
def test_quantised_tensors_need_a_configuration_that_says_how(method, sound, tmp_path):
    folder = shutil.copytree(sound[method], tmp_path / "model")
    edit_json(folder / "config.json", "quantization_config")
    with pytest.raises(TokenplaneError, match="quantization_config"):
        read_model(folder)


def test_actorder_needs_its_tensor(sound, tmp_path):
    folder = shutil.copytree(sound["compressed-tensors"], tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=with_weights(actorder="group"))
    with pytest.raises(InvalidInputError, match="weight_g_idx, which actorder calls for"):
        read_model(folder)


def test_an_old_configuration_cannot_name_a_file_elsewhere(sound, tmp_path):
    shutil.copy(sound["gptq"] / "config.json", tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"model_file_base_name": "../model"}))
    with pytest.raises(InvalidInputError, match="not a file beside it"):
        read_model(tmp_path)
