"""The usual keys of `config.json`, each with the way to read it from a GGUF file. The defaults are llama.cpp's."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenplane import checks
from tokenplane_engine.models.config import ModelConfig, TransformerConfig
from tokenplane_engine.models.gguf.keys import GgufKeys
from tokenplane_engine.models.gguf.rope import original_context, position_axes, rope_parameters

_SOFTMAX, SIGMOID = 1, 2
"""Values of `expert_gating_func`."""


def _has_attention_bias(keys: GgufKeys) -> bool:
    return any(keys.has_tensor(f"attn_{name}.bias") for name in ("q", "k", "v", "qkv", "output"))


def _has_mlp_bias(keys: GgufKeys) -> bool:
    return any(keys.has_tensor(f"ffn_{name}.bias") for name in ("gate", "up", "down"))


def _norm_epsilon(keys: GgufKeys) -> float:
    """A file may have it under either name, or both."""
    plain = keys.number("attention.layer_norm_epsilon") if "attention.layer_norm_epsilon" in keys else None
    return keys.number("attention.layer_norm_rms_epsilon", plain)


def _mlp_size(keys: GgufKeys) -> int:
    """A file whose layers all have experts may lack it."""
    return keys.count("feed_forward_length", 0) or keys.size(
        "expert_feed_forward_length", keys.size("embedding_length")
    )


def _expert_size(keys: GgufKeys) -> int:
    return keys.count("expert_feed_forward_length", 0) or _mlp_size(keys) // keys.size("expert_used_count")


def _layers_without_experts(keys: GgufKeys) -> list[int]:
    return [layer for layer in range(keys.layers) if not keys.has_tensor("ffn_gate_inp.weight", layer)]


_USUAL: Mapping[str, Callable[[GgufKeys], Any]] = {
    "vocab_size": lambda keys: keys.rows("token_embd.weight"),
    "hidden_size": lambda keys: keys.size("embedding_length"),
    "max_position_embeddings": lambda keys: keys.size("context_length"),
    "tie_word_embeddings": lambda keys: not keys.has_tensor("output.weight"),
    "num_hidden_layers": lambda keys: keys.layers,
    "num_attention_heads": lambda keys: keys.size("attention.head_count"),
    "num_key_value_heads": lambda keys: keys.size("attention.head_count_kv", keys.size("attention.head_count")),
    "head_dim": lambda keys: keys.head_size,
    "intermediate_size": _mlp_size,
    "rms_norm_eps": _norm_epsilon,
    "layer_norm_epsilon": _norm_epsilon,
    "attention_bias": _has_attention_bias,
    "qkv_bias": _has_attention_bias,
    "mlp_bias": _has_mlp_bias,
    "sliding_window": lambda keys: None,  # A family that has windows calls `GgufKeys.windows`.
    "original_max_position_embeddings": original_context,
    "num_experts": lambda keys: keys.size("expert_count"),
    "num_local_experts": lambda keys: keys.size("expert_count"),
    "n_routed_experts": lambda keys: keys.size("expert_count"),
    "num_experts_per_tok": lambda keys: keys.size("expert_used_count"),
    "moe_intermediate_size": _expert_size,
    "n_shared_experts": lambda keys: keys.size("expert_shared_count"),
    "shared_expert_intermediate_size": lambda keys: keys.count("expert_shared_feed_forward_length", _mlp_size(keys)),
    "first_k_dense_replace": lambda keys: keys.count("leading_dense_block_count", 0),
    "mlp_only_layers": _layers_without_experts,
    "n_group": lambda keys: keys.count("expert_group_count", 0) or 1,
    "topk_group": lambda keys: keys.count("expert_group_used_count", 0) or 1,
    "norm_topk_prob": lambda keys: keys.flag("expert_weights_norm", default=False),
    "routed_scaling_factor": lambda keys: keys.number("expert_weights_scale", 0) or 1,
}


def complete_settings(keys: GgufKeys, config: type[ModelConfig], own: Mapping[str, Any]) -> dict[str, Any]:
    """Add to a family's `own` settings each usual one that its configuration declares."""
    keys.expect("attention.causal", True)
    declared = config.__struct_fields__
    if "n_group" not in declared:  # Any experts are then scored by a softmax, in one group.
        keys.expect("expert_gating_func", _SOFTMAX, 0)
        keys.expect("expert_group_count", 1, 0)
        keys.expect("expert_group_used_count", 1, 0)
    settings = {key: read(keys) for key, read in _USUAL.items() if key in declared and key not in own} | dict(own)
    if issubclass(config, TransformerConfig) and "rope_parameters" not in own:
        settings["rope_parameters"] = rope_parameters(keys, settings["head_dim"], partial=config.rotates_partly)
        if config.mrope_section:
            settings["rope_parameters"]["mrope_section"] = position_axes(keys)
    return settings


def recurrent_head_size(keys: GgufKeys) -> int:
    """Return the size of a recurrent layer's heads. The file has their number under the name `time_step_rank`."""
    size, left_over = divmod(keys.size("ssm.inner_size"), keys.size("ssm.time_step_rank"))
    checks.require(not left_over, "ssm.time_step_rank must divide ssm.inner_size")
    return size
