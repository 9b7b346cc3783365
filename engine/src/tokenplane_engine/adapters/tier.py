"""Keeps the books of one tier of the adapter cache: its blocks, who owns each page, and who may be evicted."""

from collections import Counter, OrderedDict
from collections.abc import Hashable

import numpy as np

from tokenplane import Buffer, BufferSpec, Device, Purpose
from tokenplane_engine.adapters.layout import PageFormat, TierPlan


class Tier:
    """Hands out pages to owners, and evicts the least recently used owners that are not pinned.

    `pin` reserves room, and `claim` takes the pages later. So a claim never fails, and nothing is evicted early.
    """

    def __init__(self, device: Device, plan: TierPlan, format: PageFormat, name: str) -> None:
        assert plan.config.total_num_pages
        assert plan.config.max_pages_per_block
        self.config = plan.config
        self.size = plan.config.total_num_pages
        self.blocks: list[Buffer] = []
        self.pages: OrderedDict[Hashable, list[int]] = OrderedDict()
        """The pages of each owner, the least recently used first."""
        self.pinned_pages = 0
        self.evictions = 0
        self._device = device
        self._memory = plan.memory
        self._format = format
        self._name = name
        self._block_pages = plan.config.max_pages_per_block
        self._free: list[int] = []
        self._pins: Counter[Hashable] = Counter()
        self._grow(0 if plan.on_demand else self.size)

    def is_pinned(self, owner: Hashable) -> bool:
        """Return whether `owner` is safe from eviction."""
        return owner in self._pins

    def has_room(self, owner: Hashable, count: int) -> bool:
        """Return whether an owner of `count` pages fits beside the pinned ones."""
        return owner in self._pins or self.pinned_pages + count <= self.size

    def pin(self, owner: Hashable, count: int) -> None:
        """Reserve `count` pages for `owner`, and protect it from eviction. An owner may be pinned many times."""
        if owner not in self._pins:
            self.pinned_pages += count
        self._pins[owner] += 1

    def unpin(self, owner: Hashable, count: int) -> None:
        """Undo one `pin`. After the last, the owner counts as the most recently used."""
        self._pins[owner] -= 1
        if not self._pins[owner]:
            del self._pins[owner]
            self.pinned_pages -= count
            if owner in self.pages:
                self.pages.move_to_end(owner)

    def claim(self, owner: Hashable, count: int) -> list[int]:
        """Give `count` pages to an owner that `has_room`, evicting whole idle owners as needed."""
        self._grow(count)
        while len(self._free) < count:
            self.drop(next(idle for idle in self.pages if idle not in self._pins))
            self.evictions += 1
        self.pages[owner] = [self._free.pop() for _ in range(count)]
        return self.pages[owner]

    def drop(self, owner: Hashable) -> None:
        """Free the pages of `owner`, if it has any."""
        self._free += reversed(self.pages.pop(owner, []))

    def locate(self, page: int) -> tuple[Buffer, int]:
        """Return the block that holds a page, and the page's first slot there."""
        block, index = divmod(page, self._block_pages)
        return self.blocks[block], index * self._format.slots_per_page

    @property
    def _allocated_pages(self) -> int:
        return min(self.size, len(self.blocks) * self._block_pages)

    def _grow(self, wanted: int) -> None:
        """Allocate blocks until `wanted` pages are free, or the tier has its full size."""
        while len(self._free) < wanted and self._allocated_pages < self.size:
            first = self._allocated_pages
            count = min(self._block_pages, self.size - first)
            spec = BufferSpec(
                shape=(count * self._format.slots_per_page, self._format.page_width),
                dtype=self._format.dtype,
                purpose=Purpose.LORA_PAGES,
                memory=self._memory,
                name=f"lora.{self._name}.{len(self.blocks)}",
            )
            self.blocks.append(self._device.allocate(spec))
            self._free[:0] = reversed(range(first, first + count))
            if self.config.init_to_zero:
                self._device.write(self.blocks[-1], np.zeros(spec.shape, spec.numpy_dtype))
