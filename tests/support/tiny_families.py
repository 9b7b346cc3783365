"""A tiny random model of each family, with the settings that its published configurations use."""

import copy

import torch
import transformers

from tests.support.tiny_models import HYBRIDS, SIZES, save_random

_WINDOW = {"sliding_window": 11}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_GRANITE = {
    "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}  # fmt: skip
_GRANITE_MOE = _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 64}
_GEMMA = _WINDOW | {"head_dim": 32, "num_hidden_layers": 3, "query_pre_attn_scalar": 24}
_LOCAL_THEN_GLOBAL = ["sliding_attention", "full_attention"]
_GEMMA_3 = _GEMMA | {
    "layer_types": [*_LOCAL_THEN_GLOBAL, "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    },
}
_GEMMA_4 = _WINDOW | {
    "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 6.0,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}  # fmt: skip
_GEMMA_4_EDGE = _GEMMA_4 | {
    "num_hidden_layers": 4, "layer_types": 2 * _LOCAL_THEN_GLOBAL, "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
}  # fmt: skip
_MINISTRAL_3 = {
    "head_dim": 32,
    "rope_parameters": _YARN | {"rope_theta": 900.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = {"shared_expert_intermediate_size": 96}
_GROUPED = {
    "n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}  # fmt: skip
_DEEPSEEK = _GROUPED | {
    "first_k_dense_replace": 1, "num_key_value_heads": 6, "q_lora_rank": 64, "kv_lora_rank": 48,
    "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 32,
    "rope_parameters": _YARN | {"rope_theta": 900.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}  # fmt: skip
_NEMOTRON_MOE = HYBRIDS["nemotron_h"] | _GROUPED | {
    "num_hidden_layers": 4, "hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 96,
}  # fmt: skip
LONGROPE_SWITCH = 40
"""Past this length, the tiny Phi-4 takes its long factors."""

TINY = {
    "smollm3": {"num_hidden_layers": 3, "no_rope_layer_interval": 2},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE | {"shared_intermediate_size": 96},
    "granitemoehybrid": _GRANITE_MOE | {
        "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "shared_intermediate_size": 96,
        "position_embedding_type": "nope", "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16,
    },
    "granitemoehybrid/dense": _GRANITE | {
        "layer_types": ["attention", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0,
        "shared_intermediate_size": 96, "position_embedding_type": "rope", "mamba_n_heads": 8,
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0},
    "gemma3_text": _GEMMA_3,
    "gemma4_text": _GEMMA_4_EDGE,
    "gemma4_text/experts": _GEMMA_4 | {
        "layer_types": _LOCAL_THEN_GLOBAL, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "phi3": _WINDOW,
    "phi3/longrope": {
        "partial_rotary_factor": 0.75, "original_max_position_embeddings": LONGROPE_SWITCH, "tie_word_embeddings": True,
        "rope_scaling": {
            "type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [2, 3, 5, 8, 13, 21]
        },
    },
    "ministral3": _MINISTRAL_3,
    "mixtral": _WINDOW | {"num_local_experts": 4, "intermediate_size": 64},
    "olmo2": {},
    "olmo3": _WINDOW | {"layer_types": _LOCAL_THEN_GLOBAL, "rope_scaling": _YARN},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 64},
    "glm": {"head_dim": 32},
    "glm4": {"head_dim": 32},
    "glm4_moe": _GROUPED | {"head_dim": 32, "n_group": 1, "topk_group": 1, "attention_bias": True, "use_qk_norm": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen2_moe": _QWEN_MOE | _SHARED | _WINDOW | {"use_sliding_window": True, "mlp_only_layers": [0]},
    "qwen3_moe": _QWEN_MOE | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_5_moe_text": HYBRIDS["qwen3_5_text"] | _QWEN_MOE | _SHARED,
    "qwen3_next": HYBRIDS["qwen3_5_text"] | _QWEN_MOE | _SHARED,
    "gpt_oss": _WINDOW | {
        "head_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64, "swiglu_limit": 1.5,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "nemotron_h/experts": _NEMOTRON_MOE,
    "nemotron_h/latent": _NEMOTRON_MOE | {"moe_latent_size": 64},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v3/plain_queries": _DEEPSEEK | {
        "q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False,
        "n_shared_experts": 2,
    },
}  # fmt: skip
"""The settings of each, by its `model_type` and, after a slash, the name of a variant."""

RECURRENT = ("granitemoehybrid", "qwen3_5_moe_text", "qwen3_next", "nemotron_h/experts", "nemotron_h/latent")

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3_text", _GEMMA_3, _TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": (
        "gemma4_text", _GEMMA_4_EDGE, _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
    ),
    "mistral3": ("mistral", {"sliding_window": None}, _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "mistral3/ministral3": ("ministral3", _MINISTRAL_3, _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        TINY["qwen3_5_moe_text"],
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96},
    ),
}  # fmt: skip
"""The checkpoints that have a vision tower: the language model's type and settings, and the tower's settings."""


def save_family(folder, name, *, dtype=torch.float32, **changes):
    """Save the tiny model of that name, from `TINY` or `MULTIMODAL`."""
    model_type = name.partition("/")[0]
    if name in MULTIMODAL:
        text_type, text, tower = MULTIMODAL[name]
        text = {"model_type": text_type, "pad_token_id": 0} | SIZES | copy.deepcopy(text) | changes
        config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(tower))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        settings = {"pad_token_id": None} | SIZES | copy.deepcopy(TINY[name]) | changes  # transformers edits them.
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(1)
    for buffer_name, buffer in model.named_buffers():  # These are learnt too.
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
        elif buffer_name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
    return save_random(model, folder, dtype)


def family_oracle(folder):
    """Open any of them in transformers, in float32."""
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
