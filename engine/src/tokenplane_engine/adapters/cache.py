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

_IDLE_WAIT_SECONDS = 0.01
"""How long an engine with nothing to run waits for a file, before it looks for commands."""


class AdapterCache(Adapters):
    """Keeps adapters in two tiers of pages: on the host for each request, and on the device while it runs.

    Only the engine's thread calls it. Files are read on a thread of its own.
    """

    def __init__(
        self,
        device: Device,
        modules: Mapping[str, tuple[int, int]],
        max_rank: int,
        given: Sequence[LoraCacheConfig],
        max_sequences: int,
    ) -> None:
        """`modules` has the input and output widths of each module, and `given` the user's settings for the tiers."""
        self._device = device
        widths = [inputs + outputs for inputs, outputs in modules.values()]
        self._page_format, host_plan, device_plan = plan_tiers(device, given, widths, max_rank, max_sequences)
        self.host_tier = Tier(device, host_plan, self._page_format, "host")
        self.device_tier = Tier(device, device_plan, self._page_format, "device")
        self.tiers = (host_plan.config, device_plan.config)
        self._loads = 0
        # An adapter's row in each table is the number of its first page.
        table = functools.partial(BufferSpec, shape=(self.device_tier.size, len(modules)), purpose=Purpose.INPUT)
        every_slot = range(self.device_tier.size * self._page_format.slots_per_page)
        self.pages = kernels.LoraPages(
            blocks=tuple(self.device_tier.blocks),
            slots=device.allocate(table(name="lora.slots", dtype="int32", bounds=every_slot)),
            ranks=device.allocate(table(name="lora.ranks", dtype="int32", bounds=range(max_rank + 1))),
            scales=device.allocate(table(name="lora.scales")),
        )
        device.write(self.pages.scales, np.zeros(self.pages.scales.shape))
        streams = max(config.num_copy_streams for config in self.tiers)
        self._streams = itertools.cycle(range(streams) if device.capabilities.copy_streams else [None])
        # The tiers hold only keys, and this table is weak, so that a snapshot is freed after its last request.
        self._placements: weakref.WeakKeyDictionary[Adapter, Placement] = weakref.WeakKeyDictionary()
        self._reader = ThreadPoolExecutor(1, "tokenplane-adapters")
        self._reading: dict[Adapter, Future[Packed]] = {}
        self._scales: dict[Hashable, list[float]] = {}  # By the key of each adapter on the host.
        self._copying: dict[Adapter, list[Event]] = {}

    # The host tier

    def hold(self, adapter: Adapter | None) -> bool:
        """Pin an adapter on the host, and start to read it if needed. Return whether it is there already."""
        if adapter is None:
            return True
        placement = self._placement(adapter)
        if not self.host_tier.has_room(adapter.key, len(placement.used)):
            raise OutOfMemoryError(
                f"the adapter cache is full: {adapter.name} needs {len(placement.used)} host pages, and requests "
                f"hold {self.host_tier.pinned_pages} of {self.host_tier.size}: send it again, or raise total_num_pages"
            )
        self.host_tier.pin(adapter.key, len(placement.used))
        if adapter.key not in self.host_tier.pages and adapter not in self._reading:
            self._reading[adapter] = self._reader.submit(self._page_format.pack, adapter, placement)
        return adapter.key in self.host_tier.pages

    def let_go(self, adapter: Adapter | None) -> None:
        """Undo a `hold`, and cancel a read that no request waits for any more."""
        if adapter is None:
            return
        self.host_tier.unpin(adapter.key, len(self._placement(adapter).used))
        if not self.host_tier.is_pinned(adapter.key) and adapter in self._reading:
            self._reading.pop(adapter).cancel()

    def finish_loads(self) -> dict[Adapter, Exception | None]:
        """Store the adapters that have been read, in the order asked for. Return each with its error, or None."""
        outcomes: dict[Adapter, Exception | None] = {}
        finished = list(itertools.takewhile(lambda adapter: self._reading[adapter].done(), self._reading))
        for adapter in finished:
            try:
                self._store(adapter, self._reading.pop(adapter).result())
                outcomes[adapter] = None
            except Exception as error:
                outcomes[adapter] = error
        return outcomes

    def _store(self, adapter: Adapter, packed: Packed) -> None:
        self._finish_copies()
        pages = self.host_tier.claim(adapter.key, len(packed.pages))
        try:
            for page, slots in zip(pages, packed.pages, strict=True):
                block, first = self.host_tier.locate(page)
                self._device.write(block, slots, start=first)
        except BaseException:
            self.host_tier.drop(adapter.key)
            raise
        self._scales[adapter.key] = packed.scales
        self._scales = {key: self._scales[key] for key in self.host_tier.pages}
        self._loads += 1

    # The device tier

    def acquire(self, adapter: Adapter | None) -> int | None:
        """Pin a held adapter on the device and return its row. Return None while it waits for pages or a copy."""
        if adapter is None:
            return NO_ADAPTER
        placement = self._placement(adapter)
        if not self.device_tier.has_room(adapter.key, len(placement.used)):
            return None
        if adapter.key not in self.device_tier.pages:
            self._finish_copies()
            try:
                self._upload(adapter, placement, self.device_tier.claim(adapter.key, len(placement.used)))
            except BaseException:
                self.device_tier.drop(adapter.key)
                raise
        if not all(map(self._device.is_done, self._copying.get(adapter, ()))):
            return None
        self._copying.pop(adapter, None)
        self.device_tier.pin(adapter.key, len(placement.used))
        return self.device_tier.pages[adapter.key][0]

    def release(self, adapter: Adapter | None) -> None:
        """Undo an `acquire`."""
        if adapter is not None:
            self.device_tier.unpin(adapter.key, len(self._placement(adapter).used))

    def wait(self) -> None:
        """Block briefly, until an adapter may have arrived. The engine calls it when it has nothing to run."""
        if self._copying:
            self._finish_copies()
        elif self._reading:
            wait(self._reading.values(), _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def counts(self) -> AdapterCounts:
        """Return the counters that `Stats` reports."""
        tier = self.device_tier
        return AdapterCounts(self._loads, tier.evictions, tier.size, tier.size - tier.pinned_pages)

    def close(self) -> None:
        """Stop reading files."""
        self._reader.shutdown(cancel_futures=True)

    def _placement(self, adapter: Adapter) -> Placement:
        placement = self._placements.get(adapter)
        if placement is None:
            placement = self._page_format.place(weights.size for weights in adapter.modules)
            self._placements[adapter] = placement
        return placement

    def _upload(self, adapter: Adapter, placement: Placement, pages: list[int]) -> None:
        """Start to copy an adapter from the host tier into `pages` of the device tier, and fill in its tables."""
        events: list[Event] = []
        self._copying[adapter] = events
        host_pages = self.host_tier.pages[adapter.key]
        for host_page, device_page, count in zip(host_pages, pages, placement.used, strict=True):
            source, source_start = self.host_tier.locate(host_page)
            target, target_start = self.device_tier.locate(device_page)
            rows = {"source_start": source_start, "target_start": target_start, "count": count}
            events.append(self._device.copy(source, target, stream=next(self._streams), **rows))
        self._write_tables(adapter, placement, pages)

    def _write_tables(self, adapter: Adapter, placement: Placement, pages: list[int]) -> None:
        """Write the adapter's row of each table: every module's first slot, rank and scale."""
        shape = (1, self.pages.slots.shape[1])
        slots = np.zeros(shape, np.int32)
        ranks = np.zeros(shape, np.int32)
        scales = np.zeros(shape, np.float32)
        modules = zip(adapter.modules, self._scales[adapter.key], placement.starts, strict=True)
        for weights, scale, (page, slot) in modules:
            slots[0, weights.module] = pages[page] * self._page_format.slots_per_page + slot
            ranks[0, weights.module] = weights.rank
            scales[0, weights.module] = scale
        self._device.write(self.pages.slots, slots, start=pages[0])
        self._device.write(self.pages.ranks, ranks, start=pages[0])
        self._device.write(self.pages.scales, scales, start=pages[0])

    def _finish_copies(self) -> None:
        """Wait for every copy in flight, so that an eviction cannot hand out pages that a copy still uses."""
        while self._copying:
            adapter, events = self._copying.popitem()
            try:
                for event in events:
                    self._device.wait(event)
            except BaseException:
                self.device_tier.drop(adapter.key)  # Its pages may hold anything.
                raise
