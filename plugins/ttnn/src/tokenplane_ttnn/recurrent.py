"""The kernels that advance a recurrent state."""

from collections.abc import Callable
from typing import Any

from tokenplane import BufferSpec, Purpose, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.storage import OnHost, Storage

IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Chip, Any], None]] = {}


def supports(k: kernels.Kernel) -> bool:
    """Whether a kernel of a class in `IMPLEMENTATIONS` runs on the chip."""
    return False


def make_storage(chip: Chip, spec: BufferSpec) -> Storage | None:
    """How to hold a buffer that only these kernels use. None for any other buffer."""
    if spec.purpose in (Purpose.RECURRENT_STATE, Purpose.CONV_STATE):  # Only the fallback, on the host, reads them.
        return OnHost(spec)
    return None
