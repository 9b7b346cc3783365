"""The keys and tensors of a GGUF file. `tests/gguf` has every family, from llama.cpp's own converter."""

import gguf
import numpy as np
import pytest

from tests.support.llama_cpp_files import Blocks, write_decoded, write_file
from tests.support.llama_cpp_models import llama_as_gguf
from tests.support.tiny_models import engine_logprobs, oracle, oracle_logprobs, random_tokens, save_model
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.models.loading import read_model

IDS = random_tokens(60)
EXACT = {"kv_cache_dtype": "float32", "fallback": False}
ONES = np.ones(8)


@pytest.fixture(scope="module")
def llama(tiny):
    return llama_as_gguf(tiny)


def assert_matches(llm, folder):
    np.testing.assert_allclose(engine_logprobs(llm, IDS), oracle_logprobs(oracle(folder), IDS), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"llama.rope.scale_linear": 4.0}),
        ("mistral", {"sliding_window": 11}, {"llama.attention.sliding_window": 11}),
        ("mixtral", {"num_local_experts": 4, "intermediate_size": 64}, {}),
    ],
)
def test_the_families_that_share_an_architecture_match_transformers(open_llm, tmp_path, family, settings, keys):
    usual, tensors = llama_as_gguf(save_model(tmp_path, family, **settings))
    assert_matches(open_llm(write_file(tmp_path / "model.gguf", usual | keys, tensors), **EXACT), tmp_path)


def test_a_tensor_of_frequency_factors_gives_llama_3s_scaling(open_llm, tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    folder = save_model(tmp_path, rope_parameters={"rope_type": "llama3", "rope_theta": 900.0} | scaling)
    keys, tensors = llama_as_gguf(folder)
    tensors["rope_freqs.weight"] = 900.0 ** -(np.arange(8) / 8) / oracle(folder).model.rotary_emb.inv_freq.numpy()
    assert_matches(open_llm(write_file(tmp_path / "model.gguf", keys, tensors), **EXACT), folder)


def test_a_bias_that_a_file_lacks_is_zero(open_llm, tiny, llama, tmp_path):
    keys, tensors = llama
    file = write_file(tmp_path / "model.gguf", keys, tensors | {"blk.1.attn_v.bias": np.zeros(32)})
    assert_matches(open_llm(file, **EXACT), tiny)


def test_reordered_and_fused_matrices_stay_quantised_and_exact(tmp_path):
    keys, tensors = llama_as_gguf(save_model(tmp_path, "mixtral", num_local_experts=4, intermediate_size=64))
    tensors["blk.0.attn_qkv.weight"] = np.concatenate([tensors.pop(f"blk.0.attn_{name}.weight") for name in "qkv"])
    kind = gguf.GGMLQuantizationType.Q4_1
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "gate_inp" not in name:
            tensors[name] = Blocks(gguf.quantize(tensor, kind), kind)
    file = write_file(tmp_path / "model.gguf", keys, tensors)

    expected = read_model(write_decoded(file, tmp_path / "decoded.gguf")).weights()
    for name, weight in read_model(file).weights().items():
        assert (weight.format is None) == (len(weight.shape) == 1 or name.endswith("mlp.gate.weight"))
        np.testing.assert_array_equal(weight.widened().load(), expected[name].load())


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported.* gemma3, .* llama, .* qwen3"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "key 'llama.attention.clamp_kqv' is not supported"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal False is not supported"),
        ({"prism.hadamard.version": 1}, {}, "key 'prism.hadamard.version' is not supported"),
        ({"llama.attention.head_count_kv": [2, 3]}, {}, "head_count_kv .* differs between layers"),
        ({"llama.attention.value_length": 8}, {}, "value_length 8 is not supported: it must be 16"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count 8 is not supported: it must be 16"),
        ({"llama.rope.scaling.attn_factor": 1.5}, {}, "attn_factor 1.5 is not supported"),
        ({"llama.rope.scaling.type": "yarn"}, {"rope_freqs.weight": ONES}, "only one of yarn"),
        ({}, {"output.bias": np.ones(258)}, "tensor 'output.bias' is not supported"),
        ({}, {"blk.0.attn_q.scale": ONES}, "tensor 'blk.0.attn_q.scale' is not supported"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(16)}, "tensor 'blk.0.attn_q_norm.weight' is not supported"),
        ({}, {"blk.0.post_attention_norm.weight": np.ones(96)}, "tensor 'blk.0.post_attention_norm.weight' is not"),
        ({"llama.block_count": 1}, {}, r"tensor 'blk\.1\..* is not supported"),
    ],
)
def test_what_would_change_the_output_is_refused_by_name(llama, tmp_path, keys, tensors, message):
    with pytest.raises(UnsupportedError, match=rf"model\.gguf: .*{message}"):
        read_model(write_file(tmp_path / "model.gguf", llama[0] | keys, llama[1] | tensors))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"llama.block_count": None}, {}, "it has no llama.block_count"),
        ({"llama.block_count": 10**9}, {}, "llama.block_count must be from 1 to 4096"),
        ({"llama.nextn_predict_layers": 2}, {}, "must be an integer below block_count"),
        ({"llama.embedding_length": "96"}, {}, "llama.embedding_length must be an integer"),
        ({"llama.attention.head_count": 0}, {}, "llama.attention.head_count must be above 0"),
        ({"llama.attention.head_count": [6]}, {}, "one for each of the 2 layers"),
        ({"llama.rope.freq_base": float("nan")}, {}, "llama.rope.freq_base must be a finite number"),
        ({"llama.rope.scaling.type": 3}, {}, "llama.rope.scaling.type must be one of"),
        ({"llama.attention.key_length": 2**30}, {}, r"blk.0.attn_q.weight has shape \[96, 96\]"),
        ({}, {"blk.1.ffn_down.weight": None}, "it has no tensor blk.1.ffn_down.weight"),
        ({}, {"blk.1.ffn_down.weight": np.ones((160, 96))}, r"blk.1.ffn_down.weight has shape \[160, 96\]"),
        ({}, {"token_embd.weight": ONES}, "it has no matrix token_embd.weight"),
        ({}, {"rope_freqs.weight": np.ones(9)}, "rope_freqs.weight of 8 numbers"),
        ({}, {"rope_freqs.weight": 0 * ONES}, "rope_freqs.weight must hold finite numbers above 0"),
    ],
)
def test_an_absurd_file_is_refused_by_name(llama, tmp_path, keys, tensors, message):
    with pytest.raises(InvalidInputError, match=rf"model\.gguf: .*{message}"):
        read_model(write_file(tmp_path / "model.gguf", llama[0] | keys, llama[1] | tensors))
