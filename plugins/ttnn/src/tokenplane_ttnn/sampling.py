"""The kernels that sample from logits."""

from collections.abc import Callable
from typing import Any

from tokenplane import BufferSpec, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.storage import Storage

IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Chip, Any], None]] = {}


def supports(k: kernels.Kernel) -> bool:
    """Whether a kernel of a class in `IMPLEMENTATIONS` runs on the chip."""
    return False


def make_storage(chip: Chip, spec: BufferSpec) -> Storage | None:
    """How to hold a buffer that only these kernels use. None for any other buffer."""
    return None
