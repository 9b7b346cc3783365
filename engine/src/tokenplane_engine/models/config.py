"""Reads `config.json` as transformers does. What would change the result and is not supported is refused."""

from pathlib import Path

import attrs

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.files import read_json
from tokenplane_engine.models import keys
from tokenplane_engine.models.hybrid_config import ATTENTION, RECURRENT, RecurrentConfig, read_gated_delta, read_mamba
from tokenplane_engine.models.rope import RopeConfig, read_rope

MAX_POSITIONS = 1 << 24
"""Past it, float32 rotary angles no longer tell positions apart."""

# What transformers takes for a key that is absent.
_QWEN = {
    "vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32,
    "sliding_window": 4096, "max_window_layers": 28,
}  # fmt: skip
_MISTRAL = {
    "vocab_size": 32000, "intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8,
    "sliding_window": 4096,
}  # fmt: skip
_FAMILY_DEFAULTS: dict[str, keys.Raw] = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_vl": _QWEN | {"max_position_embeddings": 128000, "head_dim": 128, "rope_theta": 5e5},
    "qwen3_5": {
        "vocab_size": 248320, "intermediate_size": 12288, "max_position_embeddings": 32768, "num_attention_heads": 16,
        "num_key_value_heads": 4, "head_dim": 256,
    },
    "nemotron_h": {
        "vocab_size": 131072, "intermediate_size": 21504, "max_position_embeddings": 4096, "num_key_value_heads": 8,
        "head_dim": 128,
    },
}  # fmt: skip
_DEFAULTS = {
    "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5,
}  # fmt: skip
_WITH_VISION = ("qwen3_vl", "qwen3_5")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_QUANTIZATION_KEYS = ("quantization_config", "quantization", "compression_config")
# Around a text_config, these are what counts.
_OUTER_KEYS = (
    "model_type",
    "architectures",
    "tie_word_embeddings",
    "vision_config",
    "reduced_vocab_size",
    *_QUANTIZATION_KEYS,
)
_UNSUPPORTED_KEYS = (
    "attention_chunk_size", "kv_sharing_modes", "per_layer_config", "configuration_files", "transformers_weights",
)  # fmt: skip


@attrs.frozen(kw_only=True)
class ModelConfig:
    """A decoder. Of a model with a vision tower, the language model."""

    family: str
    vocab_size: int
    reduced_vocab_size: int | None
    """If set, the LM head has only so many rows."""
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    """The context's limit: `max_position_embeddings`, or what a rope scaling stretches that to."""
    kinds: tuple[str, ...]
    """Each layer's: ATTENTION, RECURRENT or MLP."""
    windows: tuple[int | None, ...]
    """Each attention layer's sliding window."""
    recurrent: RecurrentConfig | None
    deepstack: int
    """How many of the first layers are followed by an addition of image features."""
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
        return len(self.kinds)

    @property
    def attention_layers(self) -> int:
        return len(self.windows)

    @property
    def recurrent_layers(self) -> int:
        return self.kinds.count(RECURRENT)

    @property
    def logits_size(self) -> int:
        return self.reduced_vocab_size or self.vocab_size

    @property
    def rotary_size(self) -> int:
        return self.rope.size(self.head_size)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path)
    try:
        return parse_config(raw)
    except TokenplaneError as error:
        raise type(error)(f"{path}: {error}") from None


def parse_config(raw: keys.Raw) -> ModelConfig:
    family = raw.get("model_type")
    if family in _WITH_VISION:
        raw = keys.section(raw, "text_config") | {key: value for key, value in raw.items() if key in _OUTER_KEYS}
    elif family in [f"{name}_text" for name in _WITH_VISION]:
        raw = raw | {"model_type": str(family).removesuffix("_text")}
    _check_kind(raw)
    return _parse(_DEFAULTS | _FAMILY_DEFAULTS[raw["model_type"]] | raw)


def _check_kind(raw: keys.Raw) -> None:
    family, supported = raw.get("model_type"), ", ".join(_FAMILY_DEFAULTS)
    # A dense nemotron_h has these keys too. Its layers say whether it uses them.
    if family != "nemotron_h" and any(raw.get(key) not in (None, 0, 1) for key in _EXPERT_KEYS):
        raise UnsupportedError(f"{family} is a mixture of experts, which is not supported: use a dense model")
    for key in _QUANTIZATION_KEYS:
        if raw.get(key):
            method = raw[key].get("quant_method", key) if isinstance(raw[key], dict) else key
            raise UnsupportedError(
                f"the model is pre-quantised ({method}), which is not supported: "
                "use the float checkpoint, with the quantization option"
            )
    if not isinstance(family, str) or family not in _FAMILY_DEFAULTS:
        raise UnsupportedError(f"model_type {family!r} is not supported: use one of {supported}")
    names = raw.get("architectures") or []
    endings = ("ForCausalLM", "Model", *["ForConditionalGeneration"] * (family in _WITH_VISION))
    if not isinstance(names, list) or not all(str(name).endswith(endings) for name in names):
        raise UnsupportedError(f"architectures {names!r} is not supported: use a causal language model")
    if not raw.get("is_causal", True):
        raise UnsupportedError("is_causal false is not supported: use a causal language model")
    for key in _UNSUPPORTED_KEYS:
        if raw.get(key):
            raise UnsupportedError(f"{key} is not supported")


def _parse(raw: keys.Raw) -> ModelConfig:
    family = raw["model_type"]
    hidden, heads = keys.size(raw, "hidden_size"), keys.size(raw, "num_attention_heads")
    kv_heads = keys.size(raw, "num_key_value_heads", heads)
    head_size = keys.size(raw, "head_dim", hidden // heads)
    positions, vocabulary = keys.size(raw, "max_position_embeddings"), keys.size(raw, "vocab_size")
    checks.require(
        positions <= MAX_POSITIONS, f"max_position_embeddings {positions} is above the limit of {MAX_POSITIONS}"
    )
    rope = read_rope(raw, positions)
    max_length = min(rope.context_length(positions), MAX_POSITIONS)
    checks.require(heads % kv_heads == 0, f"num_key_value_heads {kv_heads} must divide num_attention_heads {heads}")
    reduced = keys.size(raw, "reduced_vocab_size") if raw.get("reduced_vocab_size") else None
    checks.require((reduced or 0) <= vocabulary, f"reduced_vocab_size {reduced} is above vocab_size {vocabulary}")
    is_mamba, recurrent = family == "nemotron_h", None
    if is_mamba or family == "qwen3_5":
        kinds, recurrent = read_mamba(raw) if is_mamba else read_gated_delta(raw)
        windows: tuple[int | None, ...] = (None,) * kinds.count(ATTENTION)
    else:
        windows = _windows(raw, max_length)
        kinds = (ATTENTION,) * len(windows)
    if not is_mamba and ((rotated := rope.size(head_size)) % 2 or not rotated):
        raise InvalidInputError(f"the rotated part of head_dim {head_size} must be even and above 0, not {rotated}")
    attention_bias = family in ("llama", "qwen3", *_WITH_VISION) and keys.flag(raw, "attention_bias")
    return ModelConfig(
        family=family,
        vocab_size=vocabulary,
        reduced_vocab_size=reduced,
        hidden_size=hidden,
        intermediate_size=keys.size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_length=max_length,
        kinds=kinds,
        windows=windows,
        recurrent=recurrent if RECURRENT in kinds else None,
        deepstack=_deepstack(raw, len(kinds)) if family == "qwen3_vl" else 0,
        activation=keys.activation(raw, "mlp_hidden_act" if is_mamba else "hidden_act"),
        norm_eps=keys.epsilon(raw, "layer_norm_epsilon" if is_mamba else "rms_norm_eps"),
        rope=rope,
        tied_embeddings=keys.flag(raw, "tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "nemotron_h") and keys.flag(raw, "mlp_bias"),
        qk_norm=family in ("qwen3", *_WITH_VISION),
    )


def _deepstack(raw: keys.Raw, layers: int) -> int:
    taken = keys.section(raw, "vision_config").get("deepstack_visual_indexes")
    if taken is None:
        return min(3, layers - 1)
    checks.require(
        isinstance(taken, list) and len(taken) < layers,
        f"deepstack_visual_indexes must list fewer features than the {layers} layers, not {taken!r:.60}",
    )
    return len(taken)


def _windows(raw: keys.Raw, max_length: int) -> tuple[int | None, ...]:
    family, layers = raw["model_type"], keys.layer_count(raw)
    if family == "qwen3_vl":
        return (None,) * layers
    is_qwen = family.startswith("qwen")
    in_use = raw.get("sliding_window") is not None and (not is_qwen or keys.flag(raw, "use_sliding_window"))
    window = min(keys.size(raw, "sliding_window"), max_length) if in_use else None
    kinds = raw.get("layer_types")
    if kinds is None:
        first = keys.whole(raw["max_window_layers"]) if is_qwen and window else 0
        checks.require(checks.is_integer(first), f"max_window_layers must be an integer, not {first!r}")
        kinds = ["sliding_attention" if window and layer >= first else "full_attention" for layer in range(layers)]
    checks.require(isinstance(kinds, list) and len(kinds) == layers, f"layer_types must list {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "attention", "sliding_attention"):
            raise UnsupportedError(f"layer_types holds {kind!r}, which is not supported")
    checks.require(window or "sliding_attention" not in kinds, "layer_types slides, but no sliding_window is in use")
    windows = tuple(window if kind == "sliding_attention" and window != max_length else None for kind in kinds)
    if family == "llama" and any(windows):
        # transformers slides such a model's cache but not its mask, so it has no one result.
        raise UnsupportedError("sliding_window is not supported for llama: remove it, or use model_type mistral")
    return windows
