"""The operations that layers are written in. Each records one kernel, and returns its result."""

import enum
from typing import Any

import attrs

from tokenplane import kernels
from tokenplane_engine.caches.specs import KVCacheSpec, StateSpec
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import StepInput, Value

__all__ = ["activation", "broadcast", "linear", "rms_norm", "sigmoid", "silu", "softcap"]
"""The operations that docs/writing-a-model.md shows."""


class CacheRole(enum.Enum):
    KEYS = enum.auto()
    VALUES = enum.auto()
    WRITE_BATCH = enum.auto()
    READ_BATCH = enum.auto()


@attrs.frozen
class CacheOperand:
    """Stands for one of a layer's two buffers of blocks, or for the page table that goes with them."""

    spec: KVCacheSpec
    role: CacheRole


def embedding(tokens: Value, table: Parameter, ids: StepInput = StepInput.TOKENS) -> Value:
    """Look up a row of `table` for each token."""
    return tokens.recorder.emit(kernels.Embedding, "embedding", table.shape[1], table=table, ids=ids)


def linear(x: Value, weight: Parameter, bias: Parameter | None = None) -> Value:
    """Return `x @ weight.T + bias`."""
    return x.recorder.emit(kernels.Linear, _name_of(weight), weight.shape[0], x=x, weight=weight, bias=bias)


def head_linear(x: Value, weight: Parameter) -> Value:
    """Multiply each head of `x` by its own matrix. `weight` holds those, one below the other."""
    return x.recorder.emit(kernels.HeadLinear, _name_of(weight), weight.shape[0], x=x, weight=weight)


def rms_norm(x: Value, weight: Parameter, eps: float) -> Value:
    """Normalise each run of `len(weight)` columns: the whole row, or each head."""
    return x.recorder.emit(kernels.RmsNorm, _name_of(weight), x.width, x=x, weight=weight, eps=eps)


def layer_norm(x: Value, weight: Parameter, bias: Parameter | None, eps: float) -> Value:
    """Centre and normalise each row of an encoder."""
    return x.recorder.emit(kernels.LayerNorm, _name_of(weight), x.width, x=x, weight=weight, bias=bias, eps=eps)


def activation(function: str, x: Value) -> Value:
    """Apply one of `kernels.ACTIVATIONS`."""
    return x.recorder.emit(kernels.Activation, function, x.width, x=x, function=function)


def silu(x: Value) -> Value:
    return activation("silu", x)


def sigmoid(x: Value) -> Value:
    return activation("sigmoid", x)


def tanh(x: Value) -> Value:
    """No kernel has tanh, so this is `2 * sigmoid(2 * x) - 1`."""
    return sigmoid(x * 2.0) * 2.0 + -1.0


def softcap(x: Value, cap: float | None) -> Value:
    """Return `cap * tanh(x / cap)`, or `x` if there is no cap.

    No kernel has tanh, so this is `cap - 2 * cap * sigmoid(-2 * x / cap)`. That sigmoid is small for the largest
    logits, where 16 bits therefore round it least.
    """
    return x if cap is None else sigmoid(x * (-2 / cap)) * (-2 * cap) + cap


def row_mean(x: Value) -> Value:
    """Return the mean of each row, as one column."""
    return linear(x, Parameter.full((1, x.width), 1 / x.width))


def broadcast(column: Value, width: int, factor: float = 1.0) -> Value:
    """Repeat a value of one column `width` times, multiplied by `factor`."""
    return linear(column, Parameter.full((width, 1), factor))


def write_cache(keys: Value, values: Value, cache: KVCacheSpec) -> None:
    """Store the step's keys and values in a layer's cache."""
    batch = CacheOperand(cache, CacheRole.WRITE_BATCH)
    keys.recorder.emit_write(kernels.KVWrite, "kv_write", keys=keys, values=values, batch=batch, **_blocks(cache))


def attention(
    queries: Value, cache: KVCacheSpec, scale: float, softcap: float | None = None, sinks: Parameter | None = None
) -> Value:
    """Attend over a cache, which already holds the step's keys and values."""
    return queries.recorder.emit(
        kernels.PagedAttention,
        "attention",
        queries.width,
        queries=queries,
        batch=CacheOperand(cache, CacheRole.READ_BATCH),
        scale=scale,
        window=cache.window,
        mask=StepInput.TREE_MASK,
        softcap=softcap,
        sinks=sinks,
        **_blocks(cache),
    )


def packed_attention(queries: Value, keys: Value, values: Value, head_size: int, scale: float | None = None) -> Value:
    """Attend over all the rows of each row's own sequence, with no cache."""
    return queries.recorder.emit(
        kernels.PackedAttention,
        "attention",
        queries.width,
        queries=queries,
        keys=keys,
        values=values,
        starts=StepInput.SEQUENCE_STARTS,
        head_size=head_size,
        scale=scale or head_size**-0.5,
    )


def rotate_rows(x: Value, cos: Value, sin: Value, head_size: int) -> Value:
    """Rotate each head of an encoder's row by that row's own angles. `cos` and `sin` are inputs of the graph."""
    return x.recorder.emit(
        kernels.Rope, "rope", x.width, x=x, positions=StepInput.ROW_NUMBERS, cos=cos, sin=sin, head_size=head_size
    )


def recurrence(
    kernel: type[kernels.StateKernel], name: str, x: Value, state: StateSpec, width: int, **operands: Any
) -> Value:
    """Run one of the kernels that carry a state along each sequence. Its result has `width` columns."""
    return x.recorder.emit(kernel, name, width, x=x, state=state, batch=StepInput.STATE_BATCH, **operands)


def _blocks(cache: KVCacheSpec) -> dict[str, CacheOperand]:
    return {"key_cache": CacheOperand(cache, CacheRole.KEYS), "value_cache": CacheOperand(cache, CacheRole.VALUES)}


def _name_of(weight: Parameter) -> str:
    """Return a kernel's name for profiles: the last word of its module's name, and the part's if it has one."""
    owner = weight.source or weight
    name = owner.module.rpartition(".")[2]
    return name + weight.module.removeprefix(owner.module)
