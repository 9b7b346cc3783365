"""The families' configurations: their defaults, their published values, and what they refuse."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.comparison import assert_matches
from tests.support.tiny_families import save_family
from tests.support.tiny_models import edit_json
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.models.description import describe_model

YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
# Each has the keys in which a published model differs from the defaults, or that transformers does not declare.
# After them come its context, and its billions of weights in all and for one token, as its makers state them.
PUBLISHED = {
    "DeepSeek-V3": (
        {"model_type": "deepseek_v3", "max_position_embeddings": 163840, "scoring_func": "sigmoid", "ep_size": 1,
         "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 1,
         "rope_scaling": YARN | {"factor": 40, "original_max_position_embeddings": 4096}},
        163840, 671, 37,
    ),
    "gpt-oss-20b": (
        {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "experts_per_token": 4,
         "initial_context_length": 4096, "swiglu_limit": 7.0, "rope_theta": 150000,
         "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False,
                          "original_max_position_embeddings": 4096}},
        131072, 21, 4.2,  # 3.6 without the embedding.
    ),
    "Mixtral-8x7B": ({"model_type": "mixtral", "max_position_embeddings": 32768}, 32768, 46.7, 12.9),
    "Qwen3-30B-A3B": (
        {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True,
         "num_experts": 128, "max_position_embeddings": 40960, "sliding_window": None, "max_window_layers": 48},
        40960, 30.5, 3.3,
    ),
    "OLMoE-1B-7B": ({"model_type": "olmoe", "intermediate_size": 1024, "clip_qkv": None}, 4096, 6.9, 1.3),
    "GLM-4.5-Air": (
        {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True, "num_nextn_predict_layers": 1},
        131072, 106, 13.4,  # 12 without the embedding and the LM head.
    ),
    "Nemotron-3-Nano": (
        {"model_type": "nemotron_h", "hidden_size": 2688, "num_key_value_heads": 2, "mamba_num_heads": 64,
         "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "intermediate_size": 1856,
         "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "n_routed_experts": 128,
         "num_experts_per_tok": 6, "routed_scaling_factor": 2.5, "max_position_embeddings": 262144},
        262144, 31.6, 3.6,
    ),
    "gemma-3-4b": (
        {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": {
            "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
            "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}},
        131072, 3.88, 3.88,
    ),
    "gemma-4-E2B": (
        {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "text_config": {
            "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35,
            "num_key_value_heads": 1, "global_head_dim": 512, "num_global_key_value_heads": None, "num_experts": None,
            "num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0,
            "layer_types": 7 * (4 * ["sliding_attention"] + ["full_attention"]), "use_bidirectional_attention": None}},
        131072, 4.63, 2.3,  # 5.1 with its towers.
    ),
    "Phi-4-mini": (
        {"model_type": "phi3", "vocab_size": 200064, "num_attention_heads": 24, "num_key_value_heads": 8,
         "partial_rotary_factor": 0.75, "max_position_embeddings": 131072, "sliding_window": 262144,
         "tie_word_embeddings": True, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False,
         "rope_scaling": {"type": "longrope", "short_factor": 48 * [1.0], "long_factor": 48 * [2.0]}},
        131072, 3.8, 3.8,
    ),
}  # fmt: skip


def weights_in(model):
    return sum(
        math.prod(shape)
        for name, shape in model.tensor_shapes.items()
        if not (model.tied_embeddings and name == "lm_head.weight")
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_configuration_has_the_size_that_its_makers_state(name):
    config, context, billions, active_billions = PUBLISHED[name]
    model = describe_model(config)
    assert model.max_length == context
    assert weights_in(model) / 1e9 == pytest.approx(billions, rel=0.02)
    assert model.active_parameters / 1e9 == pytest.approx(active_billions, rel=0.02)


def test_deepseeks_cache_holds_one_latent_and_one_rotated_key_for_a_token():
    caches = describe_model(PUBLISHED["DeepSeek-V3"][0]).kv_caches
    assert [(cache.kv_heads, cache.head_size) for cache in caches] == 61 * [(1, 512 + 64)]


@pytest.mark.parametrize(
    ("name", "removed", "changes"),
    [
        ("gemma2", ["layer_types"], {"hidden_act": "relu"}),
        (
            "gemma3_text",
            ["layer_types", "rope_parameters"],
            {"sliding_window_pattern": 2, "rope_theta": 900, "rope_local_base_freq": 50,
             "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma4_text/experts", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("olmo3", ["rope_parameters"], {"rope_theta": 500000, "rope_scaling": {"rope_type": "yarn", "factor": 8}}),
        ("smollm3", ["layer_types", "no_rope_layers"], {"use_sliding_window": True, "sliding_window": 7}),
        ("qwen2_moe", ["layer_types"], {"norm_topk_prob": True}),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 6, "use_sliding_window": True, "sliding_window": 7}),
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "rope"}),
        ("deepseek_v3", ["rope_parameters"], {"rope_scaling": YARN | {"factor": 40, "mscale_all_dim": 0.7}}),
        ("gpt2", [], {"scale_attn_weights": False, "reorder_and_upcast_attn": True, "activation_function": "relu"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_an_older_spelling_or_another_setting_gives_transformers_result(open_llm, tmp_path, name, removed, changes):
    edit_json(save_family(tmp_path, name) / "config.json", *removed, **changes)
    assert_matches(open_llm, tmp_path)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "nemotron_h/experts"])
def test_experts_load_from_the_layout_that_transformers_holds_in_memory(open_llm, tmp_path, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_family(tmp_path, name))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(
        tensor.ndim == 3 and "experts" in key for key, tensor in load_file(tmp_path / "model.safetensors").items()
    )
    assert_matches(open_llm, tmp_path)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("deepseek_v3", ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight"]),
        ("qwen3_next", ["mtp.fc.weight"]),
        ("gemma4_text", ["model.layers.3.self_attn.k_proj.weight"]),
        ("gpt2", ["transformer.h.0.attn.bias"]),
    ],
)
def test_what_published_checkpoints_also_hold_is_left_out_quietly(open_llm, tmp_path, caplog, name, extra):
    path = save_family(tmp_path, name) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {key: torch.zeros(2, 2) for key in extra}, path, {"format": "pt"})
    open_llm(tmp_path)
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "kind", "named"),
    [
        ("olmoe", {"clip_qkv": 8.0}, UnsupportedError, "clip_qkv"),
        ("gpt2", {"add_cross_attention": True}, UnsupportedError, "add_cross_attention"),
        ("gpt2", {"n_embd": "96"}, InvalidInputError, "n_embd cannot be"),
        ("gemma3_text", {"use_bidirectional_attention": True}, UnsupportedError, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, UnsupportedError, "attn_logit_softcapping"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 4}}}, InvalidInputError, "sliding_window"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, InvalidInputError, "num_kv_shared_layers"),
        ("granite", {"sliding_window": 5}, UnsupportedError, "sliding_window"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, InvalidInputError, "position_embedding_type"),
        ("deepseek_v3", {"scoring_func": "softmax"}, InvalidInputError, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, InvalidInputError, "n_group 5 must divide"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "hqq"}}, UnsupportedError, "hqq"),
        ("mixtral", {"num_experts_per_tok": 5}, InvalidInputError, "num_experts_per_tok 5 is above the 4"),
        ("mixtral", {"num_local_experts": 3}, InvalidInputError, "only 3 experts"),
        ("mixtral", {"num_local_experts": 2**30}, InvalidInputError, r"no tensor .*experts\.4\."),
        ("gpt_oss", {"intermediate_size": 32}, InvalidInputError, r"gate_up_proj has shape \[6, 96, 128\]"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, InvalidInputError, "8 num"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, UnsupportedError, "mistral4"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(open_llm, tmp_path, name, changes, kind, named):
    edit_json(save_family(tmp_path, name) / "config.json", **changes)
    with pytest.raises(TokenplaneError, match=named) as caught:
        open_llm(tmp_path)
    assert type(caught.value) is kind
