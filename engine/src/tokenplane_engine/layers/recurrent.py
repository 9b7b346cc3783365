"""Layers that carry a state of fixed size along each sequence, in place of a KV cache."""

from typing import NamedTuple

from tokenplane import Purpose, kernels
from tokenplane_engine.caches.specs import StateSpec
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.linear import Linear, PackedLinear
from tokenplane_engine.layers.module import Module
from tokenplane_engine.layers.norms import GroupRMSNorm, RMSNorm


class CausalConv(Module):
    """A convolution of each channel along the sequence, followed by SiLU."""

    def __init__(self, channels: int, taps: int, *, bias: bool = False) -> None:
        self.state = StateSpec(shape=(channels, taps), purpose=Purpose.CONV_STATE)
        self.weight = Parameter((channels, 1, taps))
        self.bias = Parameter((channels,)) if bias else None

    def forward(self, x: Value) -> Value:
        weight = self.weight.reshaped(*self.state.shape)
        return ops.recurrence(kernels.CausalConv, "conv", x, self.state, x.width, weight=weight, bias=self.bias)


def _per_head(heads: int) -> Parameter:
    """Declare a constant of a recurrence. It stays float32, because the recurrence would compound its rounding."""
    return Parameter((heads,), keep_float32=True)


class DeltaNetSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int


class GatedDeltaNet(Module):
    """Linear attention by the gated delta rule."""

    def __init__(self, width: int, sizes: DeltaNetSizes, eps: float) -> None:
        heads = sizes.value_heads
        values = heads * sizes.value_size
        channels = 2 * sizes.key_heads * sizes.key_size + values
        self.sizes = sizes
        self.state = StateSpec(shape=(heads, sizes.key_size, sizes.value_size), purpose=Purpose.RECURRENT_STATE)
        self.declare_inputs(width, channels)
        self.conv1d = CausalConv(channels, sizes.conv_taps)
        self.A_log = _per_head(heads)
        self.dt_bias = _per_head(heads)
        self.norm = RMSNorm(sizes.value_size, eps)
        self.out_proj = Linear(values, width)

    def declare_inputs(self, width: int, channels: int) -> None:
        """Declare the projections that `project` uses."""
        self.in_proj_qkv = Linear(width, channels)
        self.in_proj_z = Linear(width, self.sizes.value_heads * self.sizes.value_size)
        self.in_proj_a = Linear(width, self.sizes.value_heads)
        self.in_proj_b = Linear(width, self.sizes.value_heads)

    def project(self, x: Value) -> tuple[Value, Value, Value, Value]:
        """Return the convolution's input, the output's gate, and the kernel's `a` and `b`."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)

    def forward(self, x: Value) -> Value:
        qkv, z, a, b = self.project(x)
        y = ops.recurrence(
            kernels.GatedDelta,
            "delta",
            self.conv1d(qkv),
            self.state,
            z.width,
            a=a,
            b=b,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            key_heads=self.sizes.key_heads,
        )
        return self.out_proj(ops.silu(z) * self.norm(y))


class MambaSizes(NamedTuple):
    heads: int
    head_size: int
    state_size: int
    groups: int
    """Of B and of C."""
    conv_taps: int


class Mamba2(Module):
    """A selective state-space layer. `step_limits` are the smallest time step and the largest, if there is one."""

    def __init__(
        self,
        width: int,
        sizes: MambaSizes,
        eps: float,
        *,
        bias: bool,
        conv_bias: bool,
        step_limits: tuple[float, float | None],
    ) -> None:
        heads = sizes.heads
        inner = heads * sizes.head_size
        channels = inner + 2 * sizes.groups * sizes.state_size
        self.sizes = sizes
        self.step_limits = step_limits
        self.state = StateSpec(shape=(heads, sizes.head_size, sizes.state_size), purpose=Purpose.RECURRENT_STATE)
        self.in_proj = PackedLinear(width, {"z": inner, "xbc": channels, "dt": heads}, bias=bias)
        self.conv1d = CausalConv(channels, sizes.conv_taps, bias=conv_bias)
        self.A_log = _per_head(heads)
        self.dt_bias = _per_head(heads)
        self.D = _per_head(heads)
        self.norm = GroupRMSNorm(inner, sizes.groups, eps)
        self.out_proj = Linear(inner, width, bias=bias)

    def forward(self, x: Value) -> Value:
        z, xbc, dt = self.in_proj.split(x)
        y = ops.recurrence(
            kernels.SelectiveScan,
            "scan",
            self.conv1d(xbc),
            self.state,
            z.width,
            dt=dt,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            d=self.D,
            groups=self.sizes.groups,
            dt_min=self.step_limits[0],
            dt_max=self.step_limits[1],
        )
        return self.out_proj(self.norm(ops.silu(z) * y))
