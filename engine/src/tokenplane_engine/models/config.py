"""Reads `config.json` as transformers does. What would change the result and is not supported is refused."""

from pathlib import Path
from typing import Any

import attrs

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.loading.files import read_json
from tokenplane_engine.models.rope import RopeConfig, read_rope

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# What transformers takes for a key that is absent. The sizes have defaults there too; here they are required.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_FAMILY_DEFAULTS["ministral"] = _FAMILY_DEFAULTS["mistral"]
_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6}
_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu", "relu2": "relu2", "sigmoid": "sigmoid",
}  # fmt: skip
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_UNSUPPORTED_KEYS = ("attention_chunk_size", "per_layer_config", "configuration_files", "transformers_weights")
_MAX_LAYERS = 4096


@attrs.frozen(kw_only=True)
class ModelConfig:
    """A dense decoder of the Llama family."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    activation: str
    norm_eps: float
    rope: RopeConfig
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path)
    try:
        return parse_config(raw)
    except TokenplaneError as error:
        raise type(error)(f"{path}: {error}") from None


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    _check_kind(raw)
    return _parse(_DEFAULTS | _FAMILY_DEFAULTS[raw["model_type"]] | raw)


def _check_kind(raw: dict[str, Any]) -> None:
    family, supported = raw.get("model_type"), ", ".join(_FAMILY_DEFAULTS)
    if any(raw.get(key) not in (None, 0, 1) for key in _EXPERT_KEYS):
        raise UnsupportedError(f"{family} is a mixture of experts, which is not supported: use a dense model")
    for key in ("quantization_config", "quantization", "compression_config"):
        if raw.get(key):
            method = raw[key].get("quant_method", key) if isinstance(raw[key], dict) else key
            raise UnsupportedError(
                f"the model is pre-quantised ({method}), which is not supported: "
                "use the float checkpoint, with the quantization option"
            )
    if not isinstance(family, str) or family not in _FAMILY_DEFAULTS:
        raise UnsupportedError(f"model_type {family!r} is not supported: use one of {supported}")
    names = raw.get("architectures") or []
    if not isinstance(names, list) or not all(str(name).endswith(("ForCausalLM", "Model")) for name in names):
        raise UnsupportedError(f"architectures {names!r} is not supported: use a causal language model")
    if raw.get("is_causal") is False:
        raise UnsupportedError("is_causal false is not supported: use a causal language model")
    for key in _UNSUPPORTED_KEYS:
        if raw.get(key):
            raise UnsupportedError(f"{key} is not supported")


def _parse(raw: dict[str, Any]) -> ModelConfig:
    family = raw["model_type"]
    hidden, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads = _size(raw, "num_key_value_heads", heads)
    head_size = _size(raw, "head_dim", hidden // heads)
    max_length = _size(raw, "max_position_embeddings")
    checks.require(heads % kv_heads == 0, f"num_key_value_heads {kv_heads} must divide num_attention_heads {heads}")
    checks.require(head_size % 2 == 0, f"head_dim {head_size} must be even")
    activation, eps = raw["hidden_act"], raw["rms_norm_eps"]
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise UnsupportedError(f"hidden_act {activation!r} is not supported: use one of {', '.join(_ACTIVATIONS)}")
    checks.require(checks.is_number(eps) and eps >= 0, f"rms_norm_eps must be a number of 0 or more, not {eps!r}")
    attention_bias = family in ("llama", "qwen3") and _flag(raw, "attention_bias")
    return ModelConfig(
        vocab_size=_size(raw, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_length=max_length,
        windows=_windows(raw, max_length),
        activation=_ACTIVATIONS[activation],
        norm_eps=eps,
        rope=read_rope(raw, max_length),
        tied_embeddings=_flag(raw, "tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and _flag(raw, "mlp_bias"),
        qk_norm=family == "qwen3",
    )


def _windows(raw: dict[str, Any], max_length: int) -> tuple[int | None, ...]:
    family, layers = raw["model_type"], _size(raw, "num_hidden_layers")
    checks.require(layers <= _MAX_LAYERS, f"num_hidden_layers {layers} is above the limit of {_MAX_LAYERS}")
    is_qwen = family.startswith("qwen")
    in_use = raw.get("sliding_window") is not None and (not is_qwen or _flag(raw, "use_sliding_window"))
    window = min(_size(raw, "sliding_window"), max_length) if in_use else None
    kinds = raw.get("layer_types")
    if kinds is None:
        first = raw["max_window_layers"] if is_qwen and window else 0
        checks.require(checks.is_integer(first), f"max_window_layers must be an integer, not {first!r}")
        kinds = ["sliding_attention" if window and layer >= first else "full_attention" for layer in range(layers)]
    checks.require(isinstance(kinds, list) and len(kinds) == layers, f"layer_types must list {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise UnsupportedError(f"layer_types holds {kind!r}, which is not supported")
    checks.require(window or "sliding_attention" not in kinds, "layer_types slides, but no sliding_window is in use")
    windows = tuple(window if kind == "sliding_attention" and window != max_length else None for kind in kinds)
    if family == "llama" and any(windows):
        # transformers slides such a model's cache but not its mask, so it has no one result.
        raise UnsupportedError("sliding_window is not supported for llama: remove it, or use model_type mistral")
    return windows


def _size(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise InvalidInputError(f"{key} is missing")
    checks.require(checks.is_integer(value) and 0 < value < 2**31, f"{key} must be a positive integer, not {value!r}")
    return value


def _flag(raw: dict[str, Any], key: str) -> bool:
    checks.require(raw.get(key) in (None, True, False), f"{key} must be true or false, not {raw.get(key)!r}")
    return bool(raw.get(key))
