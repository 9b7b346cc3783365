"""The values that launches have left in scratch buffers."""

from collections.abc import Hashable

from tokenplane import kernels
from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.storage import Rows


class LiveScratch:
    """Outside a trace nothing says when a step is over, so its last values stay, and the sharded ones take L1.

    A kernel with another number of rows may need that room for itself, and so moves them to DRAM first.
    """

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._written: set[Rows] = set()
        self._sharded: dict[Rows, None] = {}  # In order, so that a step always makes the same calls.
        self._rehearsed: set[Hashable] = set()

    def make_room(self, kernel: kernels.Kernel) -> None:
        row_counts = {storage.spec.shape[0] for storage in _activations(kernel)}
        if row_counts:
            for storage in [storage for storage in self._sharded if storage.spec.shape[0] not in row_counts]:
                storage.spill()
                del self._sharded[storage]

    def note(self, kernel: kernels.Kernel) -> None:
        """Call it after each launch. A kernel may also have changed the form of what it only read."""
        for storage in _activations(kernel):
            if storage.loose:
                self._written.add(storage)
            if (tensor := storage.sharded_tensor) is None:
                continue
            self._sharded[storage] = None
            # Compile the move now. After a capture, a new program would put every trace out of date.
            key = tuple(tensor.shape), tensor.memory_config()
            if key not in self._rehearsed and not self._chip.capturing:
                cores.interleaved(self._chip, tensor)
                self._rehearsed.add(key)

    def drop(self) -> None:
        self._sharded.clear()
        while self._written:
            if (storage := self._written.pop()).loose:
                storage.free()


def _activations(kernel: kernels.Kernel) -> list[Rows]:
    return [buffer.handle for buffer in kernel.buffers if isinstance(buffer.handle, Rows)]
