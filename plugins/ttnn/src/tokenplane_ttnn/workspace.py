"""Keeps DRAM for the intermediate results of kernels that need much more than their activations.

The engine gives the KV cache most of the memory that is free, and knows nothing of those results. But it allocates
states and adapters first. So their buffers hold some memory back until a kernel runs.
"""

import weakref

from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.sdk import Tensor

_FLOAT32_TILE_BYTES = 4 * TILE * TILE
_MOST_OF_FREE_MEMORY = 0.3

_workspaces: "weakref.WeakValueDictionary[Chip, Workspace]" = weakref.WeakValueDictionary()


class Workspace:
    """Kernels run in turn, so a chip has one, as large as the largest need. It lasts as long as its buffers."""

    def __init__(self) -> None:
        self._tensor: Tensor = None
        self._asked_bytes = 0

    @classmethod
    def hold(cls, chip: Chip, nbytes: int) -> "Workspace":
        """Hold back `nbytes`, or less if memory is short. A step that is not the largest may still fit."""
        workspace = _workspaces.setdefault(chip, cls())
        if nbytes > workspace._asked_bytes:
            workspace._tensor, workspace._asked_bytes = None, nbytes
            affordable = int(chip.memory_info("device").free * _MOST_OF_FREE_MEMORY)
            if tiles := min(nbytes, affordable) // _FLOAT32_TILE_BYTES:
                workspace._tensor = chip.allocate(Format((tiles * TILE, TILE), "float32"), "device")
        return workspace

    def release(self) -> None:
        """Make the memory free for the kernel that is about to run."""
        self._tensor = None
