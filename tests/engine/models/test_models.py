"""Each family and each spelling of a config, against transformers."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.comparison import assert_matches
from tests.support.tiny_families import TINY
from tests.support.tiny_models import edit_json, save_model
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.models.description import describe_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "dtype": torch.float16}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "shard": "100KB"}),
        ("llama", {"hidden_size": 42, "intermediate_size": 37, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("mistral", {"sliding_window": 11}),
        ("qwen2", {}),
        ("qwen2", {**SLIDING, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3", {"attention_bias": True, "dtype": torch.float64}),
    ],
    ids=str,
)
def test_a_tiny_model_matches_at_every_position(open_llm, tmp_path, backend, family, config):
    assert_matches(open_llm, save_model(tmp_path, family, **config), backend=backend)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rope_theta": 77},
        {"rope_theta": 77.0, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 77.0}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
        {"rope_theta": 77.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 77.0, **LLAMA3}},
        {"rope_scaling": {"type": "llama3", **LLAMA3}, "original_max_position_embeddings": 32},
        {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_parameters": {"rope_theta": 77.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": None, "original_max_position_embeddings": 100}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 8, "attention_factor": 1.3}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"head_dim": None, "pretraining_tp": 2, "partial_rotary_factor": 1.0, "sliding_window": None},
        {"tie_word_embeddings": True},  # With a head of its own, which then stays.
        *({"hidden_act": name} for name in ("swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2")),
        *({"hidden_act": name} for name in ("gelu_accurate", "gelu_python_tanh")),
        {"model_type": "mistral"},
        {"model_type": "mistral", "sliding_window": None, "attention_bias": True},
        {"model_type": "mistral", "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    ],
    ids=json.dumps,
)
def test_a_spelling_gives_transformers_result(open_llm, editable, changes):
    edit_json(editable / "config.json", "rope_parameters", "rms_norm_eps", "hidden_act", "architectures", **changes)
    assert_matches(open_llm, editable)


@pytest.mark.parametrize(
    "changes", [{"sliding_window": 9, "max_window_layers": 0}, {**SLIDING, "max_window_layers": 0}]
)
def test_qwen_slides_only_when_it_says_so(open_llm, tmp_path, changes):
    edit_json(save_model(tmp_path, "qwen2") / "config.json", "layer_types", **changes)
    assert_matches(open_llm, tmp_path)


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}, 96),
        ({"type": "yarn", "factor": 4.0}, 128),
        ({"type": "linear", "factor": 3.0}, 96),
    ],
    ids=str,
)
@pytest.mark.parametrize("window", [{}, {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 0}])
def test_a_rope_scaling_stretches_the_context(open_llm, tmp_path, scaling, limit, window):
    folder = save_model(tmp_path, "qwen2", max_position_embeddings=32, **window)
    edit_json(folder / "config.json", "rope_parameters", rope_scaling=scaling)
    assert open_llm(folder).max_model_len == limit
    assert_matches(open_llm, folder)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 100},
        {"type": "dynamic", "factor": 4.0},
        {"type": "llama3", **LLAMA3, "factor": 32.0},
    ],
    ids=str,
)
def test_other_scalings_leave_the_context_as_it_is_stated(open_llm, editable, scaling):
    edit_json(editable / "config.json", rope_scaling=scaling)
    assert open_llm(editable).max_model_len == 700


def equations(model):
    """All that a description holds, in a form that can be compared."""
    nodes = [(node.kernel, re.sub(r" at 0x\w+", "", repr(node.operands))) for node in model.graph.nodes]
    return nodes, model.tensor_shapes, model.max_length, model.tied_embeddings


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_vl_text", "qwen3_5_text", "starcoder2"),
        *dict.fromkeys(name.partition("/")[0] for name in TINY),
    ],
)
def test_each_absent_key_has_transformers_default(family):
    needed = {
        "nemotron_h": {"hybrid_override_pattern": "M*-E"},
        "granitemoehybrid": {"layer_types": 16 * ["mamba", "attention"]},
        "glm4_moe": {"head_dim": 128},  # Its defaults give heads of 42 columns, of which 21 cannot be rotated.
    }
    bare = {"model_type": family} | needed.get(family, {})
    complete = transformers.AutoConfig.for_model(**bare).to_json_string(use_diff=False)
    assert equations(describe_model(bare)) == equations(describe_model(json.loads(complete)))


def test_a_bare_decoder_with_tied_embeddings_loads(open_llm, tmp_path):
    path = save_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    save_file({name.removeprefix("model."): tensor for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    assert_matches(open_llm, tmp_path)


@pytest.mark.parametrize(
    ("changes", "kind", "named"),
    [
        ({"num_local_experts": 8}, UnsupportedError, "num_local_experts .* not a mixture of experts"),
        ({"model_type": "bloom"}, UnsupportedError, "bloom"),
        ({"model_type": ["llama"]}, UnsupportedError, "model_type"),
        ({"quantization_config": {"quant_method": "eetq"}}, UnsupportedError, "quant_method 'eetq'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, UnsupportedError, "SequenceClassification"),
        ({"rope_scaling": {"type": "axial"}}, UnsupportedError, "axial"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, UnsupportedError, "each type of layer"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, UnsupportedError, "mish"),
        ({"is_causal": False}, UnsupportedError, "is_causal"),
        ({"is_causal": 0}, UnsupportedError, "is_causal"),
        ({"kv_sharing_modes": ["produce", "reuse"]}, UnsupportedError, "kv_sharing_modes"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 0}}, InvalidInputError, "attention_factor"),
        ({"sliding_window": 5}, UnsupportedError, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, UnsupportedError, "linear_attention"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, InvalidInputError, "low_freq_factor"),
        ({"model_type": "qwen2", **SLIDING, "max_window_layers": None}, InvalidInputError, "max_window_layers"),
        ({"hidden_size": "96"}, InvalidInputError, "hidden_size"),
        ({"vocab_size": None}, InvalidInputError, "vocab_size cannot be null"),
        ({"num_key_value_heads": 4}, InvalidInputError, "must divide"),
        ({"num_hidden_layers": 10**9}, InvalidInputError, "num_hidden_layers cannot be 1000000000: .* <= 4096"),
        ({"num_hidden_layers": 3}, InvalidInputError, "no tensor model.layers.2"),
        ({"intermediate_size": 2**30}, InvalidInputError, r"gate_proj.* has shape \[160, 96\]"),
    ],
    ids=str,
)
def test_a_config_that_we_cannot_run_is_refused_by_name(open_llm, editable, changes, kind, named):
    edit_json(editable / "config.json", **changes)
    with pytest.raises(TokenplaneError, match=named) as caught:
        open_llm(editable)
    assert type(caught.value) is kind


def test_an_engine_folder_of_format_1_opens_with_an_unused_key_of_the_wrong_type():
    config = {"model_type": "mistral", "mlp_bias": "unused", "reduced_vocab_size": False}
    with pytest.raises(InvalidInputError, match="reduced_vocab_size cannot be false"):
        describe_model(config)
    stored = describe_model(config | {"tokenplane_engine": {"format_version": 1}})
    assert equations(stored) == equations(describe_model({"model_type": "mistral"}))
