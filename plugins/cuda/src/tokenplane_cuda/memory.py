"""Allocation, within the device's memory and the user's cap."""

from contextlib import suppress

import attrs

import tokenplane as tp
from tokenplane_cuda.driver import call
from tokenplane_cuda.inputs import InputSlab
from tokenplane_cuda.known_values import require_known_spec
from tokenplane_cuda.layouts import Layout, layout_of


@attrs.frozen
class Storage:
    """A buffer's handle. Scratch too keeps its address for life, so a graph may hold it."""

    address: int
    layout: Layout


class Memory:
    def __init__(self, cap: int | None, inputs: InputSlab) -> None:
        self._cap = cap
        self._inputs = inputs
        self._host_total = tp.host_memory_available()
        self._on_device = self._on_host = 0

    def info(self, memory: str) -> tp.MemoryInfo:
        if memory != "device":
            return tp.MemoryInfo(total=self._host_total, free=self._host_total - self._on_host)
        free, total = call("cuMemGetInfo")
        if self._cap is None:
            return tp.MemoryInfo(total=total, free=free)
        return tp.MemoryInfo(total=min(total, self._cap), free=min(free, self._cap - self._on_device))

    def allocate(self, spec: tp.BufferSpec) -> Storage:
        require_known_spec(spec)
        layout, on_device = layout_of(spec), spec.memory == "device"
        room = (self._cap or 2**63) - self._on_device if on_device else self._host_total - self._on_host
        address = None
        if layout.nbytes <= room:
            if on_device and spec.purpose is tp.Purpose.INPUT:
                address = self._inputs.allocate(layout.nbytes)
            with suppress(tp.OutOfMemoryError):
                if address is None:
                    address = (
                        call("cuMemAlloc", layout.nbytes) if on_device else call("cuMemHostAlloc", layout.nbytes, 0)
                    )
        if address is None:
            raise tp.OutOfMemoryError(
                f"cuda has no room for {spec}: it needs {layout.nbytes:,} bytes of {spec.memory} memory, "
                f"{self.info(spec.memory).free:,} are free"
            )
        self._count(spec, layout.nbytes)
        return Storage(int(address), layout)

    def free(self, spec: tp.BufferSpec, storage: Storage) -> None:
        """No queued work may still use it."""
        if storage.address in self._inputs:
            self._inputs.free(storage.address)
        else:
            call("cuMemFree" if spec.memory == "device" else "cuMemFreeHost", storage.address)
        self._count(spec, -storage.layout.nbytes)

    def _count(self, spec: tp.BufferSpec, size: int) -> None:
        if spec.memory == "device":
            self._on_device += size
        else:
            self._on_host += size
