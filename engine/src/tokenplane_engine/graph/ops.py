"""The operations that layers are written in. Each records one kernel, and returns its result."""

import enum
from typing import Any

import attrs

from tokenplane import kernels
from tokenplane_engine.caches.specs import KVCacheSpec, StateSpec
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import StepInput, Value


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


def embedding(tokens: Value, table: Parameter) -> Value:
    return tokens.recorder.emit(kernels.Embedding, "embedding", table.shape[1], table=table, ids=StepInput.TOKENS)


def linear(x: Value, weight: Parameter, bias: Parameter | None = None) -> Value:
    """Return `x @ weight.T + bias`."""
    return x.recorder.emit(kernels.Linear, _name_of(weight), weight.shape[0], x=x, weight=weight, bias=bias)


def rms_norm(x: Value, weight: Parameter, eps: float) -> Value:
    """Normalise each run of `len(weight)` columns: the whole row, or each head."""
    return x.recorder.emit(kernels.RmsNorm, _name_of(weight), x.width, x=x, weight=weight, eps=eps)


def activation(function: str, x: Value) -> Value:
    """Apply one of `kernels.ACTIVATIONS`."""
    return x.recorder.emit(kernels.Activation, function, x.width, x=x, function=function)


def silu(x: Value) -> Value:
    return activation("silu", x)


def sigmoid(x: Value) -> Value:
    return activation("sigmoid", x)


def scale(x: Value, weight: Parameter) -> Value:
    """Multiply each row by the vector `weight`."""
    row = weight.reshaped(1, x.width)
    return x * x.recorder.emit(kernels.Gather, _name_of(weight), x.width, x=row, indices=StepInput.ZEROS)


def attention(queries: Value, keys: Value, values: Value, cache: KVCacheSpec, scale: float) -> Value:
    """Store the keys and values in the layer's cache, and attend over it."""
    recorder = queries.recorder
    blocks = {"key_cache": CacheOperand(cache, CacheRole.KEYS), "value_cache": CacheOperand(cache, CacheRole.VALUES)}
    recorder.emit_write(
        kernels.KVWrite,
        "kv_write",
        keys=keys,
        values=values,
        batch=CacheOperand(cache, CacheRole.WRITE_BATCH),
        **blocks,
    )
    return recorder.emit(
        kernels.PagedAttention,
        "attention",
        queries.width,
        queries=queries,
        batch=CacheOperand(cache, CacheRole.READ_BATCH),
        scale=scale,
        window=cache.window,
        mask=StepInput.TREE_MASK,
        **blocks,
    )


def recurrence(
    kernel: type[kernels.StateKernel], name: str, x: Value, state: StateSpec, width: int, **operands: Any
) -> Value:
    """Run one of the kernels that carry a state along each sequence. Its result has `width` columns."""
    return x.recorder.emit(kernel, name, width, x=x, state=state, batch=StepInput.STATE_BATCH, **operands)


def _name_of(weight: Parameter) -> str:
    """Return a kernel's name for profiles: the last word of its module's name, and the part's if it has one."""
    owner = weight.source or weight
    name = owner.module.rpartition(".")[2]
    return name + weight.module.removeprefix(owner.module)
