"""Changes single elements of a step's inputs on the device, with the `Scatter` kernel."""

import numpy as np

from tokenplane import Buffer, Device, Purpose, kernels
from tokenplane_engine.running.buffer_store import BufferStore

SAMPLING_VERSION = 2
"""The version of the contract that brought `Scatter`, `Sample` and `LogProbabilities`."""
_FEWEST_UPDATES = 32
_GROWTH = 4


def may_sample(device: Device) -> bool:
    """Whether the engine may ask the device for those kernels.

    An older extension would not be shown them, and so would miss some of what a step does.
    """
    return device.contract_version >= SAMPLING_VERSION


def may_patch_inputs(device: Device) -> bool:
    """Whether `Scatter` may change a step's tokens, positions and page tables.

    That needs buffers and kernels that are made while the engine serves.
    """
    return may_sample(device) and device.capabilities.capture_anytime


class Patches:
    """Collects updates, and launches them together. So all of a step's writes can travel in one copy."""

    def __init__(self, device: Device, store: BufferStore) -> None:
        self._device = device
        self._store = store
        self._kernels: dict[tuple[Buffer, Buffer | None, int], kernels.Scatter] = {}
        self._written: dict[Buffer, list[int]] = {}
        self._due: list[kernels.Scatter] = []

    def reaches(self, out: Buffer, source: Buffer | None = None) -> bool:
        """Whether the device can update any elements of `out` with no fallback."""
        limit = self._device.capabilities.max_buffer_bytes
        if not may_sample(self._device) or (limit is not None and 2 * out.spec.nbytes > limit):
            return False
        return self._device.supports(self._kernel(out, source, 1))

    def reserve(self, out: Buffer) -> None:
        """Allocate now what any number of updates to `out` needs."""
        for count in range(0, out.spec.nbytes // 4 + _FEWEST_UPDATES, _FEWEST_UPDATES):
            self._kernel(out, None, count)

    def add(self, out: Buffer, updates: list[int], source: Buffer | None = None) -> None:
        """Send `updates`, in which each index is followed by its value. `launch` then applies them."""
        kernel = self._kernel(out, source, len(updates) // 2)
        if self._written.pop(kernel.updates, None) != updates:
            padded = np.full(kernel.updates.shape, -1, np.int32)
            padded.reshape(-1)[: len(updates)] = updates
            self._device.write(kernel.updates, padded)
        self._written[kernel.updates] = updates
        self._due.append(kernel)

    def launch(self) -> None:
        while self._due:
            self._device.launch(self._due.pop())

    def discard(self) -> None:
        """Drop the updates that were not launched."""
        self._due.clear()

    def _kernel(self, out: Buffer, source: Buffer | None, count: int) -> kernels.Scatter:
        """Return a kernel with room for `count` updates. Sizes grow by steps, so that there are few kernels."""
        size = _FEWEST_UPDATES
        while size < count:
            size *= _GROWTH
        key = out, source, size
        if key not in self._kernels:
            shape = (min(size, out.spec.nbytes // 4), 2)
            updates = self._store.get(f"{out.spec.name}.updates", shape, "int32", Purpose.INPUT)
            label = out.spec.name.partition(".")[0]  # Without the number of a cache group.
            self._kernels[key] = kernels.Scatter(out=out, updates=updates, source=source, label=label)
        return self._kernels[key]
