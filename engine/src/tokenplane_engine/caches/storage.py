"""The buffers on the device that hold a cache group: blocks of keys and values, or recurrent states."""

from collections.abc import Sequence
from contextlib import ExitStack

import attrs
import numpy as np

from tokenplane import Buffer, BufferSpec, Device, OutOfMemoryError
from tokenplane_engine.caches.sizing import LayerGroup, PoolShape
from tokenplane_engine.caches.specs import KVCacheSpec, StateSpec
from tokenplane_engine.device_limits import free_memory


class BlockStorage:
    """The keys and values of one group's layers. A block has the same number in all of them."""

    def __init__(self, device: Device, group: LayerGroup, shape: PoolShape, first_layer: int, guard: ExitStack) -> None:
        """Buffers are numbered from `first_layer` on. They are freed if `guard` exits."""
        self.window = group.window
        self.layout = shape.layout
        self.allocated_blocks = shape.allocated
        self.layers: dict[KVCacheSpec, tuple[Buffer, Buffer]] = {}
        self._device = device
        for number, (layer, block) in enumerate(group.layers.items(), first_layer):
            spec = attrs.evolve(block, shape=(shape.allocated, *block.shape[1:]))
            keys = guard.enter_context(device.allocate(attrs.evolve(spec, name=f"keys.{number}")))
            values = guard.enter_context(device.allocate(attrs.evolve(spec, name=f"values.{number}")))
            self.layers[layer] = keys, values
        self._buffers = [buffer for pair in self.layers.values() for buffer in pair]
        if device.capabilities.finite_kv:
            self.clear(0, shape.allocated)

    def copy(self, source: int, target: int) -> None:
        for buffer in self._buffers:
            self._device.copy(buffer, buffer, source_start=source, target_start=target, count=1)

    def clear(self, first: int, count: int = 1) -> None:
        for buffer in self._buffers:
            self._device.write(buffer, np.zeros((count, *buffer.shape[1:]), buffer.spec.numpy_dtype), start=first)


class StateStorage:
    """The states of a hybrid's recurrent layers. A slot has the same number in all of them."""

    def __init__(self, device: Device, states: Sequence[StateSpec], slots: int, guard: ExitStack) -> None:
        """The buffers are freed if `guard` exits."""
        needed, free = slots * sum(state.nbytes for state in states), free_memory(device)
        if free.lacks(needed):
            raise OutOfMemoryError(
                f"the recurrent state of {slots} sequences needs {needed / 1e6:,.1f} MB, but {device.name} has "
                f"{free.size / 1e6:,.1f} MB free: lower max_num_seqs"
            )
        self.slots = slots
        self.buffers: dict[StateSpec, Buffer] = {}
        self._device = device
        for number, state in enumerate(states):
            name = f"{state.purpose.value}.{number}"
            spec = BufferSpec(shape=(slots, *state.shape), purpose=state.purpose, name=name)
            self.buffers[state] = guard.enter_context(device.allocate(spec))

    def copy(self, source: int, target: int) -> None:
        for buffer in self.buffers.values():
            self._device.copy(buffer, buffer, source_start=source, target_start=target, count=1)
