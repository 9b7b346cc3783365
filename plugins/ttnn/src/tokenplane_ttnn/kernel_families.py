"""The families of kernels that choose for themselves what runs on the chip, and how their buffers are held."""

from collections.abc import Callable
from typing import Any, Protocol

from tokenplane import BufferSpec, kernels
from tokenplane_ttnn import lora, recurrent, sampling
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.storage import Storage


class KernelFamily(Protocol):
    """What each of these modules defines."""

    IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Chip, Any], None]]

    def supports(self, k: kernels.Kernel) -> bool:
        """Whether a kernel of a class in `IMPLEMENTATIONS` runs on the chip. None of its buffers is on the host."""

    def make_storage(self, chip: Chip, spec: BufferSpec) -> Storage | None:
        """How to hold a buffer that is this family's business. None for any other buffer."""


FAMILIES: tuple[KernelFamily, ...] = (sampling, lora, recurrent)
