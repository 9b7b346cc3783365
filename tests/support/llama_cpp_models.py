"""The tiny model of each family, as llama.cpp's converter can take it, and a stand-in for that converter."""

import json
import re

import gguf
import transformers

from tests.support.tiny_families import MULTIMODAL, TINY, save_family
from tests.support.tiny_models import BOS, EOS, HYBRIDS, SIZES, byte_tokenizer, oracle, save_model, save_random

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 900.0}
_LLAMA_3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 900.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
_SQUARE_HEADS = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}  # llama.cpp runs no others.
_MAMBA_HEADS = {"mamba_head_dim": 32}  # The converter wants a multiple of 64 in all.
_PLAIN = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "llama/llama3": {"rope_parameters": _LLAMA_3, "tie_word_embeddings": True, "head_dim": 32},
    "llama/linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0}},
    "mistral": {"sliding_window": None},
    "qwen2": {"rope_parameters": _YARN},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3/yarn_settings": {"rope_parameters": _YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.3}},
    "qwen3_5_text": _SQUARE_HEADS,
    "qwen3_5_text/unequal_heads": {"linear_value_head_dim": 48},
    "nemotron_h": _MAMBA_HEADS,
}
"""The families that `TINY` lacks."""

_GEMMA_3 = {"query_pre_attn_scalar": 32, "num_hidden_layers": 7, "layer_types": None}
_CARRIED = {
    "smollm3": {"num_hidden_layers": 5, "no_rope_layer_interval": 4},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": _GEMMA_3,
    "gemma3": _GEMMA_3,
    "granitemoehybrid/dense": {"intermediate_size": 96},
    "olmoe": {"num_key_value_heads": 6},
    "mixtral": {"sliding_window": None},
    "glm": {"head_dim": 16, "rms_norm_eps": 1e-5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_ctx": SIZES["max_position_embeddings"]},
    "nemotron_h/experts": _MAMBA_HEADS,
    "nemotron_h/latent": _MAMBA_HEADS,
    "qwen2_moe": {"use_sliding_window": False, "mlp_only_layers": []},
    "qwen3_5_moe_text": _SQUARE_HEADS,
    "qwen3_5_moe": _SQUARE_HEADS,
    "qwen3_next": _SQUARE_HEADS,
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v3": {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "scoring_func": "sigmoid"},
    "deepseek_v3/plain_queries": {"rope_interleave": True, "attention_bias": False, "scoring_func": "sigmoid"},
}
"""Changes to `TINY`, where a GGUF file does not record a setting, or llama.cpp runs only some of its values."""

EVERY = [*_PLAIN, *TINY, *MULTIMODAL, "qwen3_vl"]
FUSED = ["llama", "qwen2", "gemma4_text", "glm", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
"""Those that are converted a second time, with their projections fused."""


def save_convertible(folder, name):
    """Save the tiny model of that name, and return the job that converts it to F32, as `folder / "f32.gguf"`."""
    if name == "qwen3_vl":
        _save_qwen3_vl(folder)
    elif name in _PLAIN:
        save_model(folder, name.partition("/")[0], **_PLAIN[name])
    else:
        save_family(folder, name, **_CARRIED.get(name, {}))

    job = {"folder": folder, "out": folder / "f32.gguf", "file_type": "ALL_F32", "tiny": True}
    # The converter knows the spellings of the published configurations, and not those that transformers now saves.
    saved = json.loads((folder / "config.json").read_text())
    if name.startswith("granitemoehybrid"):
        kinds = ["attention" if kind == "full_attention" else "mamba" for kind in saved["layer_types"]]
        job["hparams"] = saved | {"layer_types": kinds}
    elif name == "deepseek_v3/plain_queries":  # llama.cpp needs the key, except at the depths of published models.
        job["hparams"] = saved | {"q_lora_rank": 0}
    elif name == "nemotron_h":
        dense = {key: value for key, value in saved.items() if not re.search("expert|moe|_group$|block_type", key)}
        job["hparams"] = dense | {key: HYBRIDS[name][key] for key in ("hybrid_override_pattern", "num_hidden_layers")}
    return job | {"no_mtp": name.startswith(("qwen3_5", "qwen3_next"))}  # transformers saves no such layer.


def _save_qwen3_vl(folder):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = SIZES | {"num_hidden_layers": 3, "head_dim": 32, "rope_parameters": rope}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower | {"deepstack_visual_indexes": [0, 1]})
    save_random(transformers.Qwen3VLForConditionalGeneration(config), folder)


def llama_as_gguf(folder, architecture="llama"):
    """Return the keys and tensors of a tiny Llama's or Mixtral's file, for the tests that run without the converter."""
    model = oracle(folder)
    config = model.config
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
    }
    tokens = [byte_tokenizer().id_to_token(id) for id in range(BOS - 1)]
    text = {
        "model": "gpt2", "pre": "gpt-2", "tokens": [*tokens, "ab", "<s>", "</s>"], "merges": ["a b"],
        "token_type": [1] * BOS + [3, 3], "bos_token_id": BOS, "eos_token_id": EOS,
    }  # fmt: skip
    keys = {f"{architecture}.{key}": value for key, value in own.items()}
    keys |= {"general.architecture": architecture} | {f"tokenizer.ggml.{key}": value for key, value in text.items()}

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    head_size = config.hidden_size // config.num_attention_heads
    tensors = {}
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().numpy()
        if experts := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj", name):
            tensors[f"blk.{experts[1]}.ffn_{experts[2]}_exps.weight"] = tensor
            continue
        if re.search(r"[qk]_proj", name):  # llama.cpp rotates neighbours, and transformers the halves of a head.
            tensor = (
                tensor.reshape(len(tensor) // head_size, 2, head_size // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
            )
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    return keys, tensors
