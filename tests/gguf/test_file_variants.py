"""Converted files, changed into the layouts of older converters, or given values that make no sense."""

import itertools
import math

import attrs
import numpy as np
import pytest
import safetensors.numpy

from tests.support.llama_cpp_files import read_file, write_file
from tests.support.llama_cpp_models import EVERY
from tests.support.tiny_families import family_oracle
from tests.support.tiny_models import engine_logprobs, oracle_logprobs, random_tokens
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.gguf import read_gguf
from tokenplane_engine.models.description import describe_model
from tokenplane_engine.models.from_gguf import config_from_gguf, weights_from_gguf

pytestmark = [pytest.mark.slow, pytest.mark.own_target]

IDS = random_tokens(90)
EXACT = {"kv_cache_dtype": "float32", "fallback": False}


def older_deepseek(keys, tensors, original):
    """It has the heads' own sizes, and `kv_b_proj` whole."""
    for kind in ("key", "value"):
        keys[f"deepseek2.attention.{kind}_length"] = keys.pop(f"deepseek2.attention.{kind}_length_mla")
    keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]
    for layer in range(2):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = original[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]


def older_mixtral(keys, tensors, original):
    """It has a matrix for each expert."""
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): matrix for index, matrix in enumerate(tensors.pop(name))}


def older_qwen3_next(keys, tensors, original):
    """It has `in_proj_qkvz` whole, and no list of the recurrent layers."""
    del keys["qwen3next.attention.recurrent_layers"]
    keys["qwen3next.full_attention_interval"] = 2
    for layer in (0, 2):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = original[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]


def older_qwen3_5(keys, tensors, original):
    """It has each of the Gated DeltaNet's projections apart."""
    for layer in (0, 2):
        qkv_gate, beta_alpha = (
            tensors.pop(f"blk.{layer}.{name}.weight") for name in ("attn_qkv_gate", "ssm_beta_alpha")
        )
        parts = [*np.split(qkv_gate, [-keys["qwen35.ssm.inner_size"]]), *np.split(beta_alpha, 2)]
        names = [f"blk.{layer}.{name}.weight" for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")]
        tensors.update(zip(names, parts, strict=True))


def older_smollm3(keys, tensors, original):
    del keys["smollm3.attention.rope_pattern"]


def older_gpt_oss(keys, tensors, original):
    del keys["gpt-oss.rope.scaling.yarn_truncate"]


def with_a_prediction_layer(keys, tensors, original):
    keys |= {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    tensors |= {name.replace("blk.1.", "blk.2."): tensor for name, tensor in tensors.items() if "blk.1." in name}
    tensors["blk.2.nextn.eh_proj.weight"] = np.zeros((96, 192))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek_v3", older_deepseek),
        ("mixtral", older_mixtral),
        ("qwen3_next", older_qwen3_next),
        ("qwen3_5_text", older_qwen3_5),
        ("smollm3", older_smollm3),
        ("gpt_oss", older_gpt_oss),
        ("glm4_moe", with_a_prediction_layer),
    ],
)
def test_other_layouts_of_a_file_give_the_same_results(open_llm, folders, name, change, tmp_path):
    keys, tensors = read_file(folders[name] / "f32.gguf")
    change(keys, tensors, safetensors.numpy.load_file(folders[name] / "model.safetensors"))
    llm = open_llm(write_file(tmp_path / "other.gguf", keys, tensors), **EXACT)
    np.testing.assert_allclose(engine_logprobs(llm, IDS), oracle_logprobs(family_oracle(folders[name]), IDS), atol=2e-4)


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_gemma_27b_scales_its_scores_by_its_width(folders, name, layers, tmp_path):
    """Its published `query_pre_attn_scalar` is the width over the heads, and no file records that."""
    keys, tensors = read_file(folders[name] / "f32.gguf")
    keys[f"{keys['general.architecture']}.block_count"] = layers
    assert config_from_gguf(read_gguf(write_file(tmp_path / "deep.gguf", keys, tensors)))["query_pre_attn_scalar"] == 16


@pytest.mark.parametrize("name", EVERY)
def test_no_value_of_any_key_gives_an_unexplained_error(folders, name):
    file = read_gguf(folders[name] / "f32.gguf")
    keys = [key for key in file.metadata if key.startswith(f"{file.architecture}.")]
    refused = 0
    for key, value in itertools.product(keys, [None, 0, 1, 7, -1, 2**31 - 1, 0.5, math.nan, True, "x", [], [1] * 9]):
        metadata = {other: own for other, own in (file.metadata | {key: value}).items() if own is not None}
        changed = attrs.evolve(file, metadata=metadata)
        try:
            weights_from_gguf(changed, describe_model(config_from_gguf(changed)))
        except (InvalidInputError, UnsupportedError):
            refused += 1
    assert refused > 6 * len(keys)
