"""All of an engine's cache groups: the bookkeeping of each on the host, and its storage on the device."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import attrs

from tokenplane import DTYPES, BufferSpec, Device, DeviceLostError, OutOfMemoryError
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.caches.block_group import BlockGroup
from tokenplane_engine.caches.block_pool import BlockPool
from tokenplane_engine.caches.sizing import PoolSizing
from tokenplane_engine.caches.specs import StateSpec
from tokenplane_engine.caches.state_group import StateGroup, slots_per_sequence
from tokenplane_engine.caches.storage import BlockStorage, StateStorage
from tokenplane_engine.device_limits import free_memory, most_that_fit

_PLACEHOLDER_WIDTH, _PLACEHOLDER_ROWS = 1024, 4096
_SAVED_STATES_PER_SEQUENCE, _FEWEST_SAVED_STATES = 4, 16
_SHARE_FOR_SAVED_STATES = 0.1

log = logging.getLogger("tokenplane")


class Cache:
    """The scheduler works on `block_groups` and `state_group`. Kernels read `block_storage` and `state_storage`."""

    def __init__(
        self,
        sizing: PoolSizing,
        states: Sequence[StateSpec],
        reserved_bytes: int,
        *,
        prefix_caching: bool,
        speculates: bool = False,
    ) -> None:
        """`reserved_bytes` of the free memory are left alone."""
        self._device = sizing.device
        self.sizing = sizing
        self.reserved_bytes = reserved_bytes
        self.block_size = sizing.block_size
        self._own_states = sizing.max_sequences * slots_per_sequence(speculates=speculates)

        saved_states = self._count_saved_states(states, reserved_bytes) if states and prefix_caching else 0
        try:
            blocks = self._allocate(states, saved_states, reserved_bytes)
        except OutOfMemoryError:
            if not saved_states:
                raise
            saved_states = 0  # They only save time, so they are never why a model does not fit.
            blocks = self._allocate(states, saved_states, reserved_bytes)
        self.prefix_caching = prefix_caching and (saved_states > 0 or not states)
        if prefix_caching and not self.prefix_caching:
            log.warning("prefix caching is off: %s has no room to save a recurrent state", self._device.name)

        self.state_group = StateGroup(sizing.max_sequences, saved_states) if states else None
        self.block_groups = self._make_groups(blocks)
        self.group_of = {layer: index for index, group in enumerate(sizing.groups) for layer in group.layers}
        """The index of each attention layer's group."""

        self.config = attrs.evolve(sizing.config, block_size=self.block_size, num_blocks=blocks)
        self.layout = self.block_storage[0].layout
        self.capacity = sizing.capacity(blocks)
        """The most positions that one sequence can reach."""
        self.growth_remedy = sizing.growth_remedy(blocks)

    def flush(self) -> None:
        """Make the copies, and clear the blocks, that the groups have asked for. It must precede each step."""
        try:
            for group, storage in zip(self.block_groups, self.block_storage, strict=True):
                while group.to_clear:
                    storage.clear(group.to_clear[-1])
                    group.to_clear.pop()
                while group.copies:
                    storage.copy(*group.copies.pop(0))
            while self.state_group and self.state_storage and self.state_group.copies:
                self.state_storage.copy(*self.state_group.copies.pop(0))
        except BaseException:
            # The engine now fails every running sequence, and the copies were for those.
            for group in self.block_groups:
                group.copies.clear()
            if self.state_group:
                self.state_group.copies.clear()
            raise

    def save_states(self) -> None:
        """Copy the states that a step has left at block edges. They only save time, so a failure fails no request."""
        try:
            while self.state_group and self.state_storage and self.state_group.saves:
                self.state_storage.copy(*self.state_group.saves.pop(0))
        except DeviceLostError:
            raise
        except Exception as error:
            log.warning("the saved recurrent states were dropped, because a copy failed: %s", error)
            assert self.state_group is not None
            self.state_group.discard_all()

    def _make_groups(self, blocks: int) -> list[BlockGroup]:
        sizing, capabilities = self.sizing, self._device.capabilities
        # Where untouched blocks cost nothing, a pool that no one sized keeps only one context of idle ones.
        frugal = capabilities.lazy_memory and sizing.is_default
        max_idle = ceil_div(sizing.max_length, self.block_size) if frugal else None
        groups = []
        for layers, shape in zip(sizing.groups, sizing.pools(blocks), strict=True):
            group = BlockGroup(
                BlockPool(shape.blocks, max_idle),
                self.block_size,
                window=layers.window,
                span=min(sizing.span(layers), shape.blocks),
                finite=capabilities.finite_kv,
                frugal=frugal,
            )
            groups.append(group)
        return groups

    def _count_saved_states(self, states: Sequence[StateSpec], reserved_bytes: int) -> int:
        """Choose how many recurrent states to keep for prefix hits. One turn of a chat uses three."""
        device, running = self._device, self._own_states
        wanted = max(_SAVED_STATES_PER_SEQUENCE * self.sizing.max_sequences, _FEWEST_SAVED_STATES)
        state_bytes = sum(state.nbytes for state in states)
        spare = max(0, free_memory(device).size - reserved_bytes - running * state_bytes)
        wanted = min(wanted, int(spare * _SHARE_FOR_SAVED_STATES) // state_bytes)
        return most_that_fit(device, max(state.nbytes for state in states), running + wanted) - running

    def _allocate(self, states: Sequence[StateSpec], saved_states: int, reserved_bytes: int) -> int:
        """Allocate every group's storage, or none. Returns the blocks of the first group."""
        device, sizing = self._device, self.sizing
        with ExitStack() as guard:
            slots = self._own_states + saved_states
            self.state_storage = StateStorage(device, states, slots, guard) if states else None
            blocks = sizing.choose_blocks(reserved_bytes)
            if sizing.is_default and not device.reports_memory:
                with _held_back(device, reserved_bytes + sizing.rotary_bytes(blocks)):
                    blocks = self._allocate_at_most(blocks)
            else:
                self._allocate_blocks(blocks)
            guard.pop_all()
        return blocks

    def _allocate_at_most(self, wanted: int) -> int:
        """Halve the pools until the device has room for them, and return the first one's blocks."""
        blocks = wanted
        while True:
            try:
                self._allocate_blocks(blocks)
                break
            except OutOfMemoryError:
                if blocks == 1:
                    raise
                blocks //= 2
        if blocks < wanted:
            self.sizing.warn_of_short_context(blocks, f"{self._device.name} has no room for a larger one")
        return blocks

    def _allocate_blocks(self, blocks: int) -> None:
        """Allocate every layer's keys and values, or none."""
        self.block_storage: list[BlockStorage] = []
        with ExitStack() as guard:
            for group, shape in zip(self.sizing.groups, self.sizing.pools(blocks), strict=True):
                first_layer = sum(len(storage.layers) for storage in self.block_storage)
                self.block_storage.append(BlockStorage(self._device, group, shape, first_layer, guard))
            guard.pop_all()


@contextmanager
def _held_back(device: Device, size: int) -> Iterator[None]:
    """Occupy `size` bytes for a `with` block, so that a pool that is sized by trial leaves them for the steps."""
    dtype = device.capabilities.activation_dtype
    width = most_that_fit(device, DTYPES[dtype].itemsize, _PLACEHOLDER_WIDTH)
    row_bytes = width * DTYPES[dtype].itemsize
    rows = ceil_div(size, row_bytes)
    rows_per_buffer = most_that_fit(device, row_bytes, _PLACEHOLDER_ROWS)
    with ExitStack() as placeholders:
        try:
            for first in range(0, rows, rows_per_buffer):
                spec = BufferSpec(shape=(min(rows_per_buffer, rows - first), width), dtype=dtype, name="placeholder")
                placeholders.enter_context(device.allocate(spec))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"activations need {size / 1e6:,.1f} MB, for which {device.name} has no room beside the weights: "
                "lower max_num_batched_tokens"
            ) from error
        yield
