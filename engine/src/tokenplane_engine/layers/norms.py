"""Normalisation layers."""

import numpy as np

from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.module import Module


class RMSNorm(Module):
    """`x / rms(x) * weight`. If `size` is less than the row, each head of that size is normalised by itself."""

    def __init__(self, size: int, eps: float) -> None:
        self.weight = Parameter((size,))
        self.eps = eps

    def forward(self, x: Value) -> Value:
        return ops.rms_norm(x, self.weight, self.eps)


class ZeroCenteredRMSNorm(RMSNorm):
    """`x / rms(x) * (1 + weight)`."""

    def forward(self, x: Value) -> Value:
        return ops.rms_norm(x, self.weight.mapped(lambda weight: 1 + weight.astype(np.float32)), self.eps)


class GroupRMSNorm(RMSNorm):
    """Normalises each of `groups` runs of columns by itself, with a weight for every column."""

    def __init__(self, size: int, groups: int, eps: float) -> None:
        super().__init__(size, eps)
        self.group_size = size // groups

    def forward(self, x: Value) -> Value:
        # The kernel gives all groups the same weights, so the real ones are applied after it.
        return ops.rms_norm(x, Parameter.full((self.group_size,), 1.0), self.eps) * self.weight


class LayerNorm(RMSNorm):
    """`(x - mean(x)) / std(x) * weight + bias`, over the whole row."""

    def __init__(self, size: int, eps: float, *, bias: bool = True) -> None:
        super().__init__(size, eps)
        self.bias = Parameter((size,)) if bias else None

    def forward(self, x: Value) -> Value:
        if x.recorder.is_encoder:
            return ops.layer_norm(x, self.weight, self.bias, self.eps)
        # A decoder must run on a backend that has only the dense kernels, so it takes the RMS norm of the centred row.
        normed = super().forward(x + ops.broadcast(ops.row_mean(x), x.width, factor=-1.0))
        return normed + self.bias if self.bias else normed
