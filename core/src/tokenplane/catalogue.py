"""Every class, field and value that a hook may be shown, by the contract version that added it.

Core shows a plugin nothing that this table lacks. The table repeats the values' own checks on purpose: a check may be
widened later, and a released version's entries never change. docs/compatibility.md says how to add an entry.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenplane import checks, kernels
from tokenplane.buffers import Buffer, BufferSpec, Purpose
from tokenplane.l2 import L2Grant, L2Policy
from tokenplane.paging import PageGeometry, PageTableLayout, PageTableRequest, PageTableUse
from tokenplane.quantization import QuantFormat, QuantizedArray
from tokenplane.tracing import Step

Allowed = Callable[[Any], bool]
"""Says whether a field may hold a value. A value that has fields of its own is then looked up by itself."""
Entries = dict[type, dict[str, Allowed]]


def opaque(_value: object) -> bool:
    """Allows anything, and core does not look inside it: a name, or a plugin's own handle."""
    return True


def instance(kind: type) -> Allowed:
    return lambda value: isinstance(value, kind)


def one_of(*choices: object) -> Allowed:
    return lambda value: value in choices


def integers(low: int, high: float = math.inf) -> Allowed:
    return lambda value: checks.is_integer(value) and low <= value <= high


def numbers(low: float, high: float = math.inf) -> Allowed:
    return lambda value: checks.is_number(value) and low <= value <= high


def optional(allowed: Allowed) -> Allowed:
    return lambda value: value is None or allowed(value)


def tuple_of(allowed: Allowed) -> Allowed:
    return lambda value: isinstance(value, tuple | list) and all(map(allowed, value))


def buffers(*names: str) -> dict[str, Allowed]:
    """Fields that each hold one buffer."""
    return dict.fromkeys(names, instance(Buffer))


def _above_zero(value: Any) -> bool:
    return numbers(0, 1e30)(value) and value > 0


_positive = integers(1)
_flag = one_of(False, True)
_array = instance(np.ndarray)
_buffer_or_none = optional(instance(Buffer))

_KERNEL: dict[str, Allowed] = {"label": opaque}
_ROW_KERNEL = _KERNEL | buffers("out") | {"live": _buffer_or_none}
_CACHE_KERNEL = _KERNEL | buffers("key_cache", "value_cache")
_PAGED_KERNEL = _CACHE_KERNEL | {"batch": instance(kernels.PagedBatch)}
_STATE_KERNEL = _KERNEL | buffers("x", "state", "out") | {"batch": instance(kernels.StateBatch)}

_VERSION_1: Entries = {
    # Buffers
    Purpose: {
        "value": one_of(
            "weight", "embedding", "constant", "activation", "input", "paged_kv", "lora_pages", "recurrent_state",
            "conv_state",
        )
    },
    BufferSpec: {
        "shape": tuple_of(_positive),
        "dtype": one_of("float32", "float16", "bfloat16", "int32"),
        "purpose": instance(Purpose),
        "memory": opaque,  # Core only passes on a memory that the backend declared.
        "scratch": _flag,
        "bounds": optional(instance(range)),
        "quantization": optional(instance(QuantFormat)),
        "name": opaque,
    },
    Buffer: {"spec": instance(BufferSpec), "handle": opaque, "device": opaque, "freed": _flag},
    QuantFormat: {
        "bits": one_of(4, 8),
        "group_size": _positive,
        "scale_dtype": one_of("float16", "float32"),
        "zero_points": _flag,
    },
    QuantizedArray: {"format": instance(QuantFormat), "values": _array, "scales": _array, "zeros": optional(_array)},

    # Page tables
    PageTableUse: {"value": one_of("prefill_write", "prefill_read", "decode")},
    PageGeometry: {
        "block_size": _positive,
        "model_max_sequence_length": _positive,
        "physical_num_blocks": _positive,
        "max_prefill_chunk_size": _positive,
    },
    PageTableLayout: {
        "block_size": _positive,
        "raw_capacity_width": _positive,
        "prefill_width": _positive,
        "decode_width": _positive,
        "alignment": _positive,
    },
    PageTableRequest: {
        "use": instance(PageTableUse),
        "layout": instance(PageTableLayout),
        "blocks": _array,
        "first_positions": _array,
        "lengths": _array,
    },

    # Kernels over rows
    kernels.Embedding: _ROW_KERNEL | buffers("table", "ids"),
    kernels.Gather: _ROW_KERNEL | buffers("x", "indices"),
    kernels.RmsNorm: _ROW_KERNEL | buffers("x", "weight") | {"eps": numbers(0)},
    kernels.Linear: _ROW_KERNEL | buffers("x", "weight") | {"bias": _buffer_or_none},
    kernels.Activation: _ROW_KERNEL | buffers("x") | {
        "function": one_of("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid")
    },
    kernels.Add: _ROW_KERNEL | buffers("x", "y"),
    kernels.Multiply: _ROW_KERNEL | buffers("x", "y"),
    kernels.Rope: _ROW_KERNEL | buffers("x", "positions", "cos", "sin") | {"head_size": _positive},
    kernels.Argmax: _ROW_KERNEL | buffers("x"),
    kernels.TopK: _ROW_KERNEL | buffers("x", "temperatures", "probabilities"),
    kernels.LoraPages: buffers("slots", "ranks", "scales") | {"blocks": tuple_of(instance(Buffer))},
    kernels.Lora: _ROW_KERNEL | buffers("x", "base", "choices") | {
        "pages": instance(kernels.LoraPages),
        "module": integers(0),
    },

    # Kernels over pages
    kernels.PagedBatch: buffers("positions", "starts", "table") | {"use": instance(PageTableUse)},
    kernels.KVWrite: _PAGED_KERNEL | buffers("keys", "values"),
    kernels.PagedAttention: _PAGED_KERNEL | buffers("queries", "out") | {
        "scale": lambda scale: checks.is_number(scale) and scale > 0,
        "window": optional(integers(1, 2**31 - 1)),
        "mask": _buffer_or_none,
    },
    kernels.KVMove: _CACHE_KERNEL | buffers("sources", "targets", "live"),

    # Kernels over states
    kernels.StateBatch: buffers("positions", "starts", "slots"),
    kernels.CausalConv: _STATE_KERNEL | buffers("weight") | {"bias": _buffer_or_none},
    kernels.GatedDelta: _STATE_KERNEL | buffers("a", "b", "a_log", "dt_bias") | {"key_heads": _positive},
    kernels.SelectiveScan: _STATE_KERNEL | buffers("dt", "a_log", "dt_bias", "d") | {
        "groups": _positive,
        "dt_min": numbers(0, 1e30),
        "dt_max": optional(numbers(0, 1e30)),
    },

    # Fused kernels
    kernels.AddRmsNorm: _KERNEL | {"add": instance(kernels.Add), "norm": instance(kernels.RmsNorm)},
    kernels.MultiLinear: _KERNEL | {"linears": tuple_of(instance(kernels.Linear))},
    kernels.GatedActivation: _KERNEL | {
        "activation": instance(kernels.Activation),
        "multiply": instance(kernels.Multiply),
    },
    kernels.RopeKVWrite: _KERNEL | {
        "queries": instance(kernels.Rope),
        "keys": instance(kernels.Rope),
        "write": instance(kernels.KVWrite),
    },

    # Traces and L2 policy
    Step: {
        "kernels": tuple_of(instance(kernels.Kernel)),
        "inputs": tuple_of(instance(Buffer)),
        "outputs": tuple_of(instance(Buffer)),
    },
    L2Policy: buffers("buffer") | {
        "start": integers(0),
        "stop": optional(_positive),
        "hit_ratio": lambda ratio: ratio == "auto" or numbers(0, 1)(ratio),
        "set_aside_bytes": optional(integers(0)),
    },
    L2Grant: {
        "window_bytes": integers(0),
        "set_aside_bytes": integers(0),
        "hit_ratio": numbers(0, 1),
        "handle": opaque,
    },
}  # fmt: skip

_VERSION_2: Entries = {
    BufferSpec: {
        "dtype": one_of("int8"),
        "shard_axis": optional(integers(0, 1)),
        "own_format": opaque,  # Core only passes on a format that the backend declared.
    },
    QuantFormat: {
        "bits": one_of(2, 3, 5, 6),
        "scale_dtype": one_of("bfloat16"),
        "offsets": _flag,
        "supergroup_size": optional(_positive),
        "factor_bits": one_of(4, 8),
        "codebook": optional(tuple_of(integers(-128, 127))),
        "float8": _flag,
        "column_orders": integers(0),
    },
    QuantizedArray: dict.fromkeys(("offsets", "scale_factors", "offset_factors", "order"), optional(_array)),
    kernels.PagedAttention: {"softcap": optional(_above_zero), "sinks": _buffer_or_none},
    kernels.HeadLinear: _ROW_KERNEL | buffers("x", "weight"),
    kernels.Routing: buffers("logits") | {
        "top_k": _positive,
        "scoring": one_of("softmax", "sigmoid"),
        "normalize": _flag,
        "choice_bias": _buffer_or_none,
        "groups": _positive,
        "top_groups": _positive,
        "scales": _buffer_or_none,
    },
    kernels.ClampedGate: {"limit": _above_zero, "alpha": _above_zero},
    kernels.Experts: _ROW_KERNEL | buffers("x", "up", "down") | {
        "routing": instance(kernels.Routing),
        "gate": _buffer_or_none,
        "function": one_of("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"),
        "clamp": optional(instance(kernels.ClampedGate)),
        "up_bias": _buffer_or_none,
        "down_bias": _buffer_or_none,
        "gate_bias": _buffer_or_none,
        "first_expert": integers(0),
    },
    kernels.Sample: _ROW_KERNEL | buffers("x", "settings", "top_k", "keys", "counters") | dict.fromkeys(
        ("counts", "count_rows", "recent", "biases", "bias_rows", "masks", "mask_rows"), _buffer_or_none
    ),
    kernels.LogProbabilities: _ROW_KERNEL | buffers("x", "tokens", "wanted", "columns"),
    kernels.Scatter: _KERNEL | buffers("out", "updates") | {"source": _buffer_or_none},
    kernels.PackedAttention: _KERNEL | buffers("queries", "keys", "values", "starts", "out") | {
        "head_size": _positive,
        "scale": lambda scale: checks.is_number(scale) and scale > 0,
        "causal": _flag,
    },
    kernels.LayerNorm: _ROW_KERNEL | buffers("x", "weight") | {"bias": _buffer_or_none, "eps": numbers(0)},
}  # fmt: skip

ADDED_IN: dict[int, Entries] = {1: _VERSION_1, 2: _VERSION_2}
"""For each version: its new classes with all their fields, and the new fields and values of older classes."""
