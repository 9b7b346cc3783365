"""Turns each kernel of the catalogue into launches: which code, what grid, and the bytes of its arguments."""

from collections.abc import Callable
from typing import Any

from tokenplane import kernels
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning import attention, linear, lora, recurrent, rowwise, selection
from tokenplane_cuda.planning.site import Site

PLANNERS: dict[type[kernels.Kernel], Callable[[Any, Site], list[Call]]] = {
    kernels.Embedding: rowwise.embedding,
    kernels.Gather: rowwise.gather,
    kernels.RmsNorm: rowwise.rms_norm,
    kernels.AddRmsNorm: rowwise.add_rms_norm,
    kernels.Activation: rowwise.activation,
    kernels.Add: rowwise.binary,
    kernels.Multiply: rowwise.binary,
    kernels.GatedActivation: rowwise.gated_activation,
    kernels.Linear: linear.linear,
    kernels.MultiLinear: linear.multi_linear,
    kernels.Rope: attention.rope,
    kernels.KVWrite: attention.kv_write,
    kernels.RopeKVWrite: attention.rope_kv_write,
    kernels.PagedAttention: attention.paged_attention,
    kernels.KVMove: attention.kv_move,
    kernels.Lora: lora.lora,
    kernels.CausalConv: recurrent.causal_conv,
    kernels.GatedDelta: recurrent.recurrence,
    kernels.SelectiveScan: recurrent.recurrence,
    kernels.Argmax: selection.argmax,
    kernels.TopK: selection.top_k,
}
"""Each raises `UnsupportedError` for a value past its kernel's limits."""
