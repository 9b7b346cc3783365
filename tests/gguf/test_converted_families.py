"""A tiny model of every family, through llama.cpp's own converter and quantiser."""

import re

import numpy as np
import pytest

from tests.support.llama_cpp_files import Blocks, decoded, read_file, write_decoded, write_file
from tests.support.llama_cpp_models import EVERY, FUSED
from tests.support.llama_cpp_tools import convert, llama_cpp_logprobs, quantize
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_families import LONGROPE_SWITCH, family_oracle
from tests.support.tiny_models import engine_logprobs, oracle_logprobs, random_tokens, save_model
from tokenplane import LoraCacheConfig, QuantizedArray
from tokenplane_engine import build
from tokenplane_engine.models.loading import read_model
from tokenplane_engine.models.registry import all_families

pytestmark = [pytest.mark.slow, pytest.mark.own_target]

IDS = random_tokens(90)
EXACT = {"kv_cache_dtype": "float32", "fallback": False}
NOT_AS_IN_LLAMA_CPP = {
    "gpt_oss": "it always truncates YaRN's ramp",
    "phi3": "it ignores the window that the file gives",
    "qwen3/yarn_settings": "it ignores the betas and the attention factor that the file gives",
    "qwen3_5_text/unequal_heads": "it does not load value heads of another size than the key heads",
}
"""The models for which llama.cpp is no oracle, each with the reason."""


def loaded(model):
    """The tensors as the kernels take them."""
    return {name: weight.load() for name, weight in read_model(model).weights().items()}


def floats(data):
    return data.dequantize() if isinstance(data, QuantizedArray) else data


def assert_holds_the_decoded_weights(open_llm, file):
    """The `gguf` package decodes the file into an F32 one, and other tests show those to be read rightly."""
    decoded_file = write_decoded(file, file.with_suffix(".decoded.gguf"))
    ours, expected = loaded(file), loaded(decoded_file)
    assert ours.keys() == expected.keys()
    for name, data in ours.items():
        np.testing.assert_array_equal(floats(data), expected[name], err_msg=name)
    results = [engine_logprobs(open_llm(path, backend="reference", **EXACT), IDS) for path in (file, decoded_file)]
    np.testing.assert_allclose(*results, atol=2e-4)
    return ours


def test_every_family_is_converted(folders):
    """Mistral 3's own class only finds the language model beside a vision tower, and a file has no tower."""
    run = {type(read_model(folder / "f32.gguf").description.network) for folder in folders.values()}
    assert {family.model_types for family in set(all_families()) - run} == {("mistral3",)}


@pytest.mark.parametrize("name", EVERY)
def test_an_f32_file_gives_transformers_results_for_the_original(open_llm, folders, name, caplog):
    llm, model = open_llm(folders[name] / "f32.gguf", **EXACT), family_oracle(folders[name])
    for ids in (IDS, IDS[: LONGROPE_SWITCH - 1]):
        np.testing.assert_allclose(engine_logprobs(llm, ids), oracle_logprobs(model, ids), atol=2e-4)
    assert "not used" not in caplog.text


@pytest.mark.parametrize("name", [name for name in EVERY if name not in NOT_AS_IN_LLAMA_CPP])
def test_an_f32_file_gives_llama_cpps_results(open_llm, folders, name):
    """This shows that we assume what llama.cpp does, where a file is silent."""
    tolerance = 0.05 if name.startswith(("gemma", "gpt2")) else 2e-4  # Its GELU is a table of float16.
    file = folders[name] / "f32.gguf"
    ours = engine_logprobs(open_llm(file, **EXACT), IDS)
    np.testing.assert_allclose(ours, llama_cpp_logprobs(file, IDS), atol=tolerance)


@pytest.mark.parametrize("name", FUSED)
def test_fused_projections_give_the_same_tensors(folders, name):
    apart, fused = loaded(folders[name] / "f32.gguf"), loaded(folders[name] / "fused.gguf")
    assert read_file(folders[name] / "f32.gguf")[1].keys() != read_file(folders[name] / "fused.gguf")[1].keys()
    assert apart.keys() == fused.keys()
    for tensor, data in fused.items():
        np.testing.assert_array_equal(data, apart[tensor], err_msg=tensor)


@pytest.mark.parametrize("file_type", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("name", EVERY)
def test_a_quantised_file_stays_so_and_holds_its_decoded_weights(open_llm, folders, name, file_type, tmp_path):
    """Rows this short make Q4_K_M a mixture of Q5_0, Q5_1 and Q8_0."""
    file = quantize(folders[name] / "f32.gguf", tmp_path / "quantised.gguf", file_type)
    ours = assert_holds_the_decoded_weights(open_llm, file)

    # Latent attention's expansion is rearranged, which no blocks survive.
    _, tensors = read_file(file)
    stored = [
        decoded(tensor).size
        for stored_name, tensor in tensors.items()
        if isinstance(tensor, Blocks) and tensor.type.name != "F16" and not re.search(r"attn_[kv]_b\.", stored_name)
    ]
    if "output.weight" not in tensors:
        del ours["lm_head.weight"]  # It is the embedding.
    kept = [data.values.size for data in ours.values() if isinstance(data, QuantizedArray)]
    assert sum(kept) == sum(stored) > 0


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", ["q_proj", "k_proj", "down_proj"]),
        ("nemotron_h", ["q_proj", "k_proj", "in_proj"]),
        ("granitemoehybrid/dense", ["k_proj", "shared_mlp.input_linear"]),
        ("qwen3_5_text", ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba"]),
    ],
)
def test_an_adapter_for_the_original_fits_the_rearranged_matrices(open_llm, folders, name, targets, tmp_path):
    adapter = save_adapter(folders[name], tmp_path, load=family_oracle, target_modules=targets, copies=False)
    cache = LoraCacheConfig(memory_type="device", dtype="float32")
    llm = open_llm(folders[name] / "f32.gguf", max_lora_rank=8, lora_cache=[cache], **EXACT)
    expected = oracle_logprobs(adapted(folders[name], adapter, family_oracle), IDS)
    np.testing.assert_allclose(engine_logprobs(llm, IDS, lora=adapter), expected, atol=3e-4)


@pytest.mark.parametrize("name", ["llama/llama3", "gemma4_text", "qwen3_next", "qwen3_vl", "granitemoehybrid"])
def test_an_engine_built_from_a_file_gives_its_results(open_llm, folders, name, tmp_path):
    file = quantize(folders[name] / "f32.gguf", tmp_path / "quantised.gguf", "Q4_K_M")
    build(file, tmp_path / "engine")
    results = [
        engine_logprobs(open_llm(path, backend="reference", **EXACT), IDS) for path in (file, tmp_path / "engine")
    ]
    np.testing.assert_allclose(*results, atol=2e-4)


def test_one_file_may_mix_every_named_type(open_llm, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 5}
    source = tmp_path / "f32.gguf"
    convert([{"folder": save_model(tmp_path, **sizes), "out": source, "file_type": "ALL_F32", "tiny": True}])
    file_types = [
        "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q4_K_S", "Q5_K_S", "Q6_K", "IQ4_NL",
        "IQ4_XS", "MXFP4_MOE",
    ]  # fmt: skip
    each = [read_file(quantize(source, tmp_path / f"{name}.gguf", name, pure=True))[1] for name in file_types]
    keys, tensors = read_file(source)
    matrices = [name for name, tensor in tensors.items() if tensor.ndim == 2]
    mixed = {name: each[index % len(each)][name] for index, name in enumerate(matrices)}
    assert {tensor.type.name for tensor in mixed.values()} == {re.sub("_S$|_MOE$", "", name) for name in file_types}

    ours = assert_holds_the_decoded_weights(open_llm, write_file(tmp_path / "mixed.gguf", keys, tensors | mixed))
    quantised = [tensor for tensor in mixed.values() if tensor.type.name not in ("F16", "BF16")]
    assert sum(isinstance(data, QuantizedArray) for data in ours.values()) == len(quantised)


def test_gpt_oss_gives_llama_cpps_results_once_its_ramp_is_truncated(open_llm, folders, tmp_path):
    keys, tensors = read_file(folders["gpt_oss"] / "f32.gguf")
    file = write_file(tmp_path / "truncated.gguf", keys | {"gpt-oss.rope.scaling.yarn_truncate": True}, tensors)
    np.testing.assert_allclose(engine_logprobs(open_llm(file, **EXACT), IDS), llama_cpp_logprobs(file, IDS), atol=2e-4)


def test_the_experts_of_gpt_oss_stay_in_mxfp4(open_llm, folders, tmp_path):
    file = quantize(folders["gpt_oss"] / "f32.gguf", tmp_path / "quantised.gguf", "MXFP4_MOE")
    ours = assert_holds_the_decoded_weights(open_llm, file)
    experts = [data for name, data in ours.items() if re.search(r"experts.*weight", name)]
    assert [data.format.feature for data in experts] == 6 * ["codebook"]


def test_k_quants_survive_the_reordering_of_value_heads(open_llm, tmp_path):
    """As in the published Qwen3.5, a head has 128 of the output projection's columns, and a block has 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    job = {"out": tmp_path / "f32.gguf", "file_type": "ALL_F32", "tiny": True, "no_mtp": True}
    convert([job | {"folder": save_model(tmp_path, "qwen3_5_text", **sizes)}])
    file = quantize(job["out"], tmp_path / "quantised.gguf", "Q4_K_M")
    ours = assert_holds_the_decoded_weights(open_llm, file)
    assert read_file(file)[1]["blk.0.ssm_out.weight"].type.name == "Q4_K"
    assert ours["model.layers.0.linear_attn.out_proj.weight"].format.bits_per_weight <= 1.15 * 4.5


def test_pieces_of_a_packed_matrix_keep_their_own_types(open_llm, folders, tmp_path):
    source = folders["qwen3_next"] / "f32.gguf"
    keys, tensors = read_file(quantize(source, tmp_path / "8.gguf", "Q8_0"))
    gate = read_file(quantize(source, tmp_path / "4.gguf", "Q4_0"))[1]["blk.0.attn_gate.weight"]
    file = write_file(tmp_path / "mixed.gguf", keys, tensors | {"blk.0.attn_gate.weight": gate})
    ours = assert_holds_the_decoded_weights(open_llm, file)
    bits = [ours[f"model.layers.0.linear_attn.in_proj_qkvz.{part}.weight"].format.bits for part in ("qkv", "z")]
    assert bits == [8, 4]
    build(file, tmp_path / "engine")
    for name, data in loaded(tmp_path / "engine").items():
        np.testing.assert_array_equal(floats(data), floats(ours[name]), err_msg=name)
