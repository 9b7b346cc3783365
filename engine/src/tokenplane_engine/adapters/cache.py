"""Moves adapters from their files to the host tier, and from there to the device, while steps go on."""

import functools
import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from tokenplane import BufferSpec, Device, Event, LoraCacheConfig, OutOfMemoryError, Purpose, kernels
from tokenplane_engine.adapters.adapter import Adapter
from tokenplane_engine.adapters.layout import Packed, Placement, plan_tiers
from tokenplane_engine.adapters.tier import Tier
from tokenplane_engine.scheduling.adapters import NO_ADAPTER, AdapterCounts, Adapters

_PATIENCE = 0.01  # Seconds that an engine with nothing to run waits for a file, before it looks for commands.


class AdapterCache(Adapters):
    """Only the engine's thread calls it. Files are read on a thread of its own."""

    def __init__(
        self,
        device: Device,
        modules: Mapping[str, tuple[int, int]],
        max_rank: int,
        given: Sequence[LoraCacheConfig],
        max_sequences: int,
    ) -> None:
        self._device = device
        self._format, host, near = plan_tiers(device, given, list(map(sum, modules.values())), max_rank, max_sequences)
        self.host = Tier(device, host, self._format, "host")
        self.near = Tier(device, near, self._format, "device")
        self.tiers = (host.config, near.config)
        self._loads = 0
        # An adapter's row in each table is the number of its first page.
        table = functools.partial(BufferSpec, shape=(self.near.size, len(modules)), purpose=Purpose.INPUT)
        every_slot = range(self.near.size * self._format.slots_per_page)
        self.pages = kernels.LoraPages(
            blocks=tuple(self.near.blocks),
            slots=device.allocate(table(name="lora.slots", dtype="int32", bounds=every_slot)),
            ranks=device.allocate(table(name="lora.ranks", dtype="int32", bounds=range(max_rank + 1))),
            scales=device.allocate(table(name="lora.scales")),
        )
        device.write(self.pages.scales, np.zeros(self.pages.scales.shape))
        streams = max(host.config.num_copy_streams, near.config.num_copy_streams)
        self._streams = itertools.cycle(range(streams) if device.capabilities.copy_streams else [None])
        # The tiers know an adapter by its key, and this table weakly, so that a snapshot ends with its last request.
        self._placements: weakref.WeakKeyDictionary[Adapter, Placement] = weakref.WeakKeyDictionary()
        self._reader = ThreadPoolExecutor(1, "tokenplane-adapters")
        self._reading: dict[Adapter, Future[Packed]] = {}
        self._scales: dict[Hashable, list[float]] = {}  # Of each adapter on the host.
        self._copying: dict[Adapter, list[Event]] = {}

    # The host tier

    def hold(self, adapter: Adapter | None) -> bool:
        if adapter is None:
            return True
        placement = self._placement(adapter)
        if not self.host.has_room(adapter.key, len(placement.used)):
            raise OutOfMemoryError(
                f"the adapter cache is full: {adapter.name} needs {len(placement.used)} host pages, and requests "
                f"hold {self.host.pinned_pages} of {self.host.size}: send it again, or raise total_num_pages"
            )
        self.host.pin(adapter.key, len(placement.used))
        if adapter.key not in self.host.pages and adapter not in self._reading:
            self._reading[adapter] = self._reader.submit(self._format.pack, adapter, placement)
        return adapter.key in self.host.pages

    def let_go(self, adapter: Adapter | None) -> None:
        if adapter is None:
            return
        self.host.unpin(adapter.key, len(self._placement(adapter).used))
        if not self.host.is_pinned(adapter.key) and adapter in self._reading:
            self._reading.pop(adapter).cancel()

    def finish_loads(self) -> dict[Adapter, Exception | None]:
        outcomes: dict[Adapter, Exception | None] = {}
        for adapter in list(itertools.takewhile(lambda adapter: self._reading[adapter].done(), self._reading)):
            try:
                self._store(adapter, self._reading.pop(adapter).result())
                outcomes[adapter] = None
            except Exception as error:
                outcomes[adapter] = error
        return outcomes

    def _store(self, adapter: Adapter, packed: Packed) -> None:
        self._finish_copies()
        pages = self.host.claim(adapter.key, len(packed.pages))
        try:
            for page, slots in zip(pages, packed.pages, strict=True):
                block, first = self.host.locate(page)
                self._device.write(block, slots, start=first)
        except BaseException:
            self.host.drop(adapter.key)
            raise
        self._scales[adapter.key] = packed.scales
        self._scales = {key: self._scales[key] for key in self.host.pages}
        self._loads += 1

    # The device tier

    def acquire(self, adapter: Adapter | None) -> int | None:
        if adapter is None:
            return NO_ADAPTER
        placement = self._placement(adapter)
        if not self.near.has_room(adapter.key, len(placement.used)):
            return None
        if adapter.key not in self.near.pages:
            self._finish_copies()
            try:
                self._upload(adapter, placement, self.near.claim(adapter.key, len(placement.used)))
            except BaseException:
                self.near.drop(adapter.key)
                raise
        if not all(map(self._device.is_done, self._copying.get(adapter, ()))):
            return None
        self._copying.pop(adapter, None)
        self.near.pin(adapter.key, len(placement.used))
        return self.near.pages[adapter.key][0]

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self.near.unpin(adapter.key, len(self._placement(adapter).used))

    def wait(self) -> None:
        if self._copying:
            self._finish_copies()
        elif self._reading:
            wait(self._reading.values(), _PATIENCE, FIRST_COMPLETED)

    def counts(self) -> AdapterCounts:
        return AdapterCounts(self._loads, self.near.evictions, self.near.size, self.near.size - self.near.pinned_pages)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _placement(self, adapter: Adapter) -> Placement:
        placement = self._placements.get(adapter)
        if placement is None:
            placement = self._placements[adapter] = self._format.place(weights.size for weights in adapter.modules)
        return placement

    def _upload(self, adapter: Adapter, placement: Placement, pages: list[int]) -> None:
        events = self._copying[adapter] = []
        for far, near, count in zip(self.host.pages[adapter.key], pages, placement.used, strict=True):
            (source, first), (target, start) = self.host.locate(far), self.near.locate(near)
            rows = {"source_start": first, "target_start": start, "count": count}
            events.append(self._device.copy(source, target, stream=next(self._streams), **rows))
        shape = (1, self.pages.slots.shape[1])
        slots, ranks, scales = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        modules = zip(adapter.modules, self._scales[adapter.key], placement.starts, strict=True)
        for weights, scale, (page, slot) in modules:
            slots[0, weights.module] = pages[page] * self._format.slots_per_page + slot
            ranks[0, weights.module], scales[0, weights.module] = weights.rank, scale
        for table, row in ((self.pages.slots, slots), (self.pages.ranks, ranks), (self.pages.scales, scales)):
            self._device.write(table, row, start=pages[0])

    def _finish_copies(self) -> None:
        """An eviction must not hand out pages that a copy still uses."""
        while self._copying:
            adapter, events = self._copying.popitem()
            try:
                for event in events:
                    self._device.wait(event)
            except BaseException:
                self.near.drop(adapter.key)  # Its pages may hold anything.
                raise
