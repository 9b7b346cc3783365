"""The bases of the families' configurations. Their keys, and each key's default, are those of transformers."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.layers.attention import Heads
from tokenplane_engine.layers.rope import Rope
from tokenplane_engine.models.rope_config import read_rope
from tokenplane_engine.models.validation import (
    MAX_POSITIONS,
    Count,
    Epsilon,
    Flag,
    LayerCount,
    Positions,
    Size,
)

FULL_ATTENTION = ("full_attention", "attention")
SLIDING_ATTENTION = ("sliding_attention",)
RECURRENT = ("linear_attention", "mamba")

_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_python_tanh": "gelu_tanh",
    "gelu_accurate": "gelu_tanh", "relu": "relu", "relu2": "relu2", "sigmoid": "sigmoid",
}  # fmt: skip


class ModelConfig(msgspec.Struct, frozen=True):
    """The keys that every family has. A subclass adds its own, and overrides the defaults."""

    vocab_size: Size = 32000
    reduced_vocab_size: Count | None = None
    """If it is set, the LM head has only so many rows."""
    hidden_size: Size = 4096
    max_position_embeddings: Positions = 2048
    tie_word_embeddings: Flag = False

    other_names: ClassVar[Mapping[str, str]] = {}
    """Further names that a file may have for keys, each with the key that it stands for."""

    @property
    def logits_size(self) -> int:
        if self.reduced_vocab_size and self.reduced_vocab_size > self.vocab_size:
            raise InvalidInputError(
                f"reduced_vocab_size {self.reduced_vocab_size} is above vocab_size {self.vocab_size}"
            )
        return self.reduced_vocab_size or self.vocab_size

    @property
    def max_length(self) -> int:
        """The longest context."""
        return self.max_position_embeddings


class AttentionConfig(ModelConfig, frozen=True):
    """Adds the usual keys of attention heads."""

    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None

    @property
    def heads(self) -> Heads:
        queries = self.num_attention_heads
        kv = self.num_key_value_heads or queries
        size = self.head_dim or self.hidden_size // queries
        checks.require(queries % kv == 0, f"num_key_value_heads {kv} must divide num_attention_heads {queries}")
        checks.require(size > 0, f"num_attention_heads {queries} is above hidden_size {self.hidden_size}")
        return Heads(queries, kv, size)


class TransformerConfig(AttentionConfig, frozen=True):
    """Adds the usual keys of a stack of rotary attention layers and gated MLPs."""

    num_hidden_layers: LayerCount = 32
    intermediate_size: Size = 11008
    hidden_act: str = "silu"
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: Flag = False
    layer_types: list[str] | None = None
    sliding_window: int | None = None

    # `read_rope` checks these, since each may stand in the other's place.
    rope_parameters: Any = None
    rope_scaling: Any = None
    rope_theta: Any = 10_000
    partial_rotary_factor: Any = 1
    original_max_position_embeddings: Any = msgspec.UNSET

    has_windows: ClassVar[bool] = False
    """Whether the family honours `sliding_window` and `layer_types`."""
    rotates_partly: ClassVar[bool] = False
    """Whether the family honours `partial_rotary_factor`."""
    mrope_section: ClassVar[tuple[int, ...]] = ()
    """The default of that key, in a family whose positions have three axes."""

    @property
    def activation(self) -> str:
        return activation_named("hidden_act", self.hidden_act)

    @property
    def rope(self) -> Rope:
        return read_rope(
            msgspec.structs.asdict(self), self.heads.size, partial=self.rotates_partly, sections=self.mrope_section
        )

    def layer_rope(self, *, slides: bool, theta: Any, head_size: int | None = None) -> Rope:
        """Return a layer's rotation, where `rope_parameters` has an entry for each type of layer.

        `theta` is the default for this type. `rope_scaling` applies to the layers that do not slide.
        """
        by_type, scaling = self.rope_parameters or {}, self.rope_scaling or {}
        checks.require(isinstance(scaling, dict), f"rope_scaling must be an object, not {scaling!r:.40}")
        checks.require(
            isinstance(by_type, dict) and all(isinstance(entry, dict | None) for entry in by_type.values()),
            f"rope_parameters must have an object for each type of layer, not {by_type!r:.60}",
        )
        own = by_type.get("sliding_attention" if slides else "full_attention") or {}
        keys = {"rope_theta": theta, "max_position_embeddings": self.max_position_embeddings}
        return read_rope(keys | {"rope_parameters": own if slides else own | scaling}, head_size or self.heads.size)

    @property
    def rope_settings(self) -> Mapping[str, Any]:
        """The object that `rope` is read from, for a family that has keys of its own in it."""
        return self.rope_scaling or self.rope_parameters or {}

    @property
    def max_length(self) -> int:
        """`max_position_embeddings`, or what a rope scaling stretches that to."""
        scaling, stated = self.rope.scaling, self.max_position_embeddings
        return min(scaling.context_length(stated), MAX_POSITIONS) if scaling else stated

    def layer_type(self, layer: int, known: Collection[str]) -> str | None:
        """Return a layer's entry of `layer_types`, which must be one of `known`. None if there is no such list."""
        if self.layer_types is None:
            return None
        layers = self.num_hidden_layers
        checks.require(len(self.layer_types) == layers, f"layer_types must list {layers} layers")
        if self.layer_types[layer] not in known:
            raise UnsupportedError(f"layer_types holds {self.layer_types[layer]!r:.40}, which is not supported")
        return self.layer_types[layer]

    def slides(self, layer: int, *, default: bool) -> bool:
        """Whether a layer is of the sliding type: as `layer_types` says, or else `default`."""
        kind = self.layer_type(layer, FULL_ATTENTION + SLIDING_ATTENTION)
        return default if kind is None else kind in SLIDING_ATTENTION

    def window(self, layer: int, size: int | None, *, default: bool = True) -> int | None:
        """Return a layer's sliding window, if it `slides` and `size` is shorter than the context."""
        slides = self.slides(layer, default=default)
        if slides and size is None and self.layer_types is not None:
            raise InvalidInputError("layer_types slides, but no sliding_window is in use")
        if size is None or not slides or size >= self.max_length:
            return None
        checks.require(size > 0, f"sliding_window must be a positive integer, not {size}")
        return size

    def check_windows(self) -> None:
        """Refuse a window in a family that has none. transformers would slide its cache, and not its mask."""
        layers = range(0 if self.has_windows else self.num_hidden_layers)
        if any(self.window(layer, self.sliding_window) for layer in layers):
            raise UnsupportedError("sliding_window is not supported for this model_type: remove it")


def activation_named(key: str, name: str) -> str:
    """Return the kernels' name for an activation function, given transformers' name for it."""
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"{key} {name!r:.40} is not supported: use one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require_silu(key: str, name: str) -> None:
    """Refuse another activation function in a recurrent layer, whose convolution kernel has SiLU built in."""
    if activation_named(key, name) != "silu":
        raise UnsupportedError(f"{key} {name!r} is not supported in a recurrent layer: use silu")


def require_attention(key: str, kinds: Sequence[str]) -> None:
    """Refuse a hybrid that has only recurrent layers, since the engine sizes a context by its KV cache."""
    if not any(kind in FULL_ATTENTION for kind in kinds):
        raise UnsupportedError(f"{key} holds no attention layer, which is not supported")


def read_step_limits(given: Any) -> tuple[float, float | None]:
    """Return the smallest time step of a Mamba-2 layer and the largest, if there is one, from `time_step_limit`."""
    given = given or [0.0, math.inf]
    low, high = given if isinstance(given, list) and len(given) == 2 else (None, None)
    unbounded = high in (math.inf, {"__float__": "Infinity"})  # The second is how transformers writes it.
    checks.require(
        checks.is_number(low) and low >= 0 and (unbounded or (checks.is_number(high) and high >= low)),
        f"time_step_limit must be two rising numbers of 0 or more, not {given!r:.60}",
    )
    return float(low or 0), None if unbounded else high
