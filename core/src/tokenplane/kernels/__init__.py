"""The kernel catalogue. Each kernel is a frozen value that names its buffers and static parameters.

Activations are token-major: [rows, width], with heads side by side in a row. A kernel checks its
shapes and dtypes when it is made, so a backend need not.
"""

from tokenplane.kernels.attention import KVMove, KVWrite, PagedAttention, PagedBatch, PagedKernel, Rope
from tokenplane.kernels.base import Kernel, RowKernel
from tokenplane.kernels.dense import (
    ACTIVATIONS,
    Activation,
    Add,
    Embedding,
    Gather,
    HeadLinear,
    Linear,
    Multiply,
    RmsNorm,
)
from tokenplane.kernels.encoder import LayerNorm, PackedAttention
from tokenplane.kernels.experts import ClampedGate, Experts, Routing
from tokenplane.kernels.fused import AddRmsNorm, GatedActivation, MultiLinear, RopeKVWrite
from tokenplane.kernels.lora import MAX_LORA_RANK, Lora, LoraPages
from tokenplane.kernels.recurrent import CausalConv, GatedDelta, SelectiveScan, StateBatch, StateKernel
from tokenplane.kernels.sampling import LogProbabilities, Sample, Scatter
from tokenplane.kernels.selection import Argmax, TopK

BASIC: tuple[type[Kernel], ...] = (
    Embedding, RmsNorm, Linear, Rope, KVWrite, PagedAttention, Activation, Add, Multiply, Gather, Argmax, TopK,
    KVMove, Lora, CausalConv, GatedDelta, SelectiveScan, Experts, HeadLinear, Sample, LogProbabilities, Scatter,
    PackedAttention, LayerNorm,
)  # fmt: skip
"""The kernels that are not made of others."""
FUSED: tuple[type[Kernel], ...] = (AddRmsNorm, MultiLinear, GatedActivation, RopeKVWrite)
"""The kernels that are made of basic ones."""

__all__ = [
    "ACTIVATIONS", "BASIC", "FUSED", "MAX_LORA_RANK", "Activation", "Add", "AddRmsNorm", "Argmax", "CausalConv",
    "ClampedGate", "Embedding", "Experts", "GatedActivation", "GatedDelta", "Gather", "HeadLinear", "KVMove", "KVWrite",
    "Kernel", "LayerNorm", "Linear", "LogProbabilities", "Lora", "LoraPages", "MultiLinear", "Multiply",
    "PackedAttention", "PagedAttention", "PagedBatch", "PagedKernel", "RmsNorm", "Rope", "RopeKVWrite", "Routing",
    "RowKernel", "Sample", "Scatter", "SelectiveScan", "StateBatch", "StateKernel", "TopK",
]  # fmt: skip
