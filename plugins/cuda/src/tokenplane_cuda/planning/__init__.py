"""Turns each kernel of the catalogue into launches: which code, what grid, and the bytes of its arguments."""

from collections.abc import Callable
from typing import Any

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.known_values import ACTIVATIONS, PAGE_TABLE_USES, SCORINGS, require_known, require_known_spec
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning import (
    attention,
    experts,
    grouped,
    linear,
    lora,
    recurrent,
    rope,
    rowwise,
    sampling,
    selection,
)
from tokenplane_cuda.planning.site import Site

PLANNERS: dict[type[kernels.Kernel], Callable[[Any, Site], list[Call]]] = {
    kernels.Embedding: rowwise.embedding,
    kernels.Gather: rowwise.gather,
    kernels.RmsNorm: rowwise.rms_norm,
    kernels.AddRmsNorm: rowwise.add_rms_norm,
    kernels.LayerNorm: rowwise.layer_norm,
    kernels.Activation: rowwise.activation,
    kernels.Add: rowwise.binary,
    kernels.Multiply: rowwise.binary,
    kernels.GatedActivation: rowwise.gated_activation,
    kernels.Linear: linear.linear,
    kernels.MultiLinear: linear.multi_linear,
    kernels.HeadLinear: grouped.head_linear,
    kernels.Experts: experts.experts,
    kernels.Rope: rope.rope,
    kernels.KVWrite: rope.kv_write,
    kernels.RopeKVWrite: rope.rope_kv_write,
    kernels.PagedAttention: attention.paged_attention,
    kernels.PackedAttention: attention.packed_attention,
    kernels.KVMove: attention.kv_move,
    kernels.Lora: lora.lora,
    kernels.CausalConv: recurrent.causal_conv,
    kernels.GatedDelta: recurrent.recurrence,
    kernels.SelectiveScan: recurrent.recurrence,
    kernels.Argmax: selection.argmax,
    kernels.TopK: selection.top_k,
    kernels.Sample: sampling.sample,
    kernels.LogProbabilities: sampling.log_probabilities,
    kernels.Scatter: sampling.scatter,
}
"""Each raises `UnsupportedError` for a value past its kernel's limits."""

_KNOWN_CLASSES = frozenset(
    {*PLANNERS, kernels.PagedBatch, kernels.StateBatch, kernels.LoraPages, kernels.Routing, kernels.ClampedGate}
)


def plan(kernel: kernels.Kernel, site: Site) -> list[Call]:
    """The launches of a kernel. Raises `UnsupportedError` if it is past a limit, or holds anything unknown."""
    _require_known_throughout(kernel)
    return PLANNERS[type(kernel)](kernel, site)


def workspace_wanted(kernel: kernels.Kernel) -> int:
    """The bytes with which a kernel runs best. It also runs with the workspace that every device has."""
    if type(kernel) is kernels.Experts:
        return experts.bytes_for_one_pass(kernel)
    if type(kernel) is kernels.MultiLinear:
        return linear.bytes_for_one_pass(kernel.linears)
    return linear.bytes_for_one_pass([kernel]) if type(kernel) is kernels.Linear else 0


def _require_known_throughout(value: Any) -> None:
    """Check a kernel or one of its fields, and all that it holds."""
    if isinstance(value, tp.Buffer):
        require_known_spec(value.spec)
    elif isinstance(value, tuple):
        for member in value:
            _require_known_throughout(member)
    elif attrs.has(type(value)):
        # By the exact class, since a subclass may mean something else.
        if type(value) not in _KNOWN_CLASSES:
            raise tp.UnsupportedError(f"the class {type(value).__name__} is not supported by cuda")
        if isinstance(value, kernels.Activation | kernels.Experts):
            require_known("activation", value.function, ACTIVATIONS)
        if isinstance(value, kernels.Routing):
            require_known("scoring", value.scoring, SCORINGS)
        if isinstance(value, kernels.PagedBatch):
            require_known("use of a page table", value.use, PAGE_TABLE_USES)
        for field in attrs.fields(type(value)):
            _require_known_throughout(getattr(value, field.name))
