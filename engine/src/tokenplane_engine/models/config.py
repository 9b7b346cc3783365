"""The bases of the families' configurations. Their keys, and each key's default, are those of transformers."""

from collections.abc import Collection, Sequence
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
    layer_types: list[str] | None = None

    # `read_rope` checks these, since each may stand in the other's place.
    rope_parameters: Any = None
    rope_scaling: Any = None
    rope_theta: Any = 10_000
    partial_rotary_factor: Any = 1
    original_max_position_embeddings: Any = msgspec.UNSET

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

    def window(self, layer: int, size: int | None, *, first_sliding: int = 0) -> int | None:
        """Return a layer's sliding window, if it has one that is shorter than the context.

        `layer_types` says which layers slide. Without it, those from `first_sliding` on do.
        """
        kind = self.layer_type(layer, FULL_ATTENTION + SLIDING_ATTENTION)
        if kind in SLIDING_ATTENTION and size is None:
            raise InvalidInputError("layer_types slides, but no sliding_window is in use")
        slides = layer >= first_sliding if kind is None else kind in SLIDING_ATTENTION
        if size is None or not slides or size >= self.max_length:
            return None
        checks.require(size > 0, f"sliding_window must be a positive integer, not {size}")
        return size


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
