"""Feed-forward layers. `activation` is one of `kernels.ACTIVATIONS`."""

from tokenplane_engine.checkpoints.expert_layouts import joined
from tokenplane_engine.checkpoints.tensors import Weight, take_tensor
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.linear import Linear, PackedLinear
from tokenplane_engine.layers.module import Module


class MLP(Module):
    def __init__(self, width: int, inner: int, activation: str, *, bias: bool = False) -> None:
        self.activation = activation
        self.up_proj = Linear(width, inner, bias=bias)
        self.down_proj = Linear(inner, width, bias=bias)

    def forward(self, x: Value) -> Value:
        return self.down_proj(ops.activation(self.activation, self.up_proj(x)))


class GatedMLP(Module):
    def __init__(self, width: int, inner: int, activation: str, *, bias: bool = False) -> None:
        self.activation = activation
        self.gate_proj = Linear(width, inner, bias=bias)
        self.up_proj = Linear(width, inner, bias=bias)
        self.down_proj = Linear(inner, width, bias=bias)

    def forward(self, x: Value) -> Value:
        return self.down_proj(ops.activation(self.activation, self.gate_proj(x)) * self.up_proj(x))


class PackedGatedMLP(Module):
    """A gated MLP whose checkpoint stores the gate above the up projection, in one matrix."""

    def __init__(self, width: int, inner: int, activation: str) -> None:
        self.activation = activation
        self.gate_up_proj = PackedLinear(width, {"gate": inner, "up": inner})
        self.down_proj = Linear(inner, width)

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        """GPTQModel stores the two halves apart."""
        if f"{prefix}gate_up_proj.weight" not in tensors and f"{prefix}gate_proj.weight" in tensors:
            shape = self.down_proj.weight.shape[::-1]
            halves = [take_tensor(tensors, f"{prefix}{name}.weight", shape) for name in ("gate_proj", "up_proj")]
            tensors[f"{prefix}gate_up_proj.weight"] = joined(halves)

    def forward(self, x: Value) -> Value:
        gate, up = self.gate_up_proj.split(x)
        return self.down_proj(ops.activation(self.activation, gate) * up)


class ResidualBlock(Module):
    """`x + silu(linear(x))`, of which drafters' heads are made."""

    def __init__(self, width: int, *, bias: bool = True) -> None:
        self.linear = Linear(width, width, bias=bias)

    def forward(self, x: Value) -> Value:
        return x + ops.silu(self.linear(x))
