"""The kernels that advance a recurrent state."""

from collections.abc import Callable
from typing import Any

from tokenplane import Buffer, BufferSpec, Purpose, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.recurrent.causal_conv import causal_conv
from tokenplane_ttnn.recurrent.gated_delta import gated_delta
from tokenplane_ttnn.recurrent.selective_scan import selective_scan
from tokenplane_ttnn.recurrent.states import MAX_INDICES, ConvStates, MatrixStates, States
from tokenplane_ttnn.storage import Mirrored, OnHost, Rows, Storage

IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Chip, Any], None]] = {
    kernels.CausalConv: causal_conv,
    kernels.GatedDelta: gated_delta,
    kernels.SelectiveScan: selective_scan,
}
_ACTIVATIONS = ("x", "a", "b", "dt", "out")
_CONSTANTS = ("weight", "bias", "a_log", "dt_bias", "d")
_MAX_STATE_SIDE = 256
"""A core keeps a head's whole matrix in L1."""
_MAX_CHANNELS = 1 << 16
"""A core keeps rows of a convolution's input in L1."""


def supports(k: kernels.Kernel) -> bool:
    """Whether a kernel of a class in `IMPLEMENTATIONS` runs on the chip."""
    assert isinstance(k, kernels.StateKernel)
    if not isinstance(k.state.handle, States):
        return False
    if not all(isinstance(buffer.handle, Rows) and buffer.dtype == "bfloat16" for buffer in _fields(k, _ACTIVATIONS)):
        return False
    from_the_host = (*_fields(k, _CONSTANTS), k.batch.positions, k.batch.starts, k.batch.slots)
    if not all(isinstance(buffer.handle, Mirrored) for buffer in from_the_host):
        return False

    share, rest = divmod(k.x.shape[0], k.batch.slots.shape[0])
    if rest or (share > 1 and share % TILE):
        return False
    if isinstance(k, kernels.CausalConv):
        return k.state.shape[1] <= _MAX_CHANNELS
    return max(k.state.shape[2:]) <= _MAX_STATE_SIDE


def make_storage(chip: Chip, spec: BufferSpec) -> Storage | None:
    """How to hold a buffer that only these kernels use. None for any other buffer."""
    if spec.purpose not in (Purpose.RECURRENT_STATE, Purpose.CONV_STATE):
        return None
    if spec.dtype == "float32" and spec.memory == "device" and spec.shape[0] <= MAX_INDICES:
        if spec.purpose is Purpose.RECURRENT_STATE and len(spec.shape) == 4:
            return MatrixStates(chip, spec)
        if spec.purpose is Purpose.CONV_STATE and len(spec.shape) == 3:
            return ConvStates(chip, spec)
    return OnHost(spec)


def _fields(k: kernels.Kernel, names: tuple[str, ...]) -> list[Buffer]:
    """The buffers that the kernel has under any of these names."""
    return [buffer for name in names if (buffer := getattr(k, name, None)) is not None]
