"""One tier of the adapter cache: its blocks, who owns each page, and who may be evicted."""

from collections import Counter, OrderedDict
from collections.abc import Hashable

import numpy as np

from tokenplane import Buffer, BufferSpec, Device, Purpose
from tokenplane_engine.adapters.layout import PageFormat, TierPlan


class Tier:
    """A pin reserves room, and a claim takes it. So a claim never fails, and nothing is evicted before it is due."""

    def __init__(self, device: Device, plan: TierPlan, format: PageFormat, name: str) -> None:
        assert plan.config.total_num_pages
        assert plan.config.max_pages_per_block
        self.config = plan.config
        self.size = plan.config.total_num_pages
        self.blocks: list[Buffer] = []
        self.pages: OrderedDict[Hashable, list[int]] = OrderedDict()
        """By owner, the least recently used first."""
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
        return owner in self._pins

    def has_room(self, owner: Hashable, count: int) -> bool:
        """Whether an owner of `count` pages fits beside the pinned ones."""
        return owner in self._pins or self.pinned_pages + count <= self.size

    def pin(self, owner: Hashable, count: int) -> None:
        self.pinned_pages += 0 if owner in self._pins else count
        self._pins[owner] += 1

    def unpin(self, owner: Hashable, count: int) -> None:
        self._pins[owner] -= 1
        if not self._pins[owner]:
            del self._pins[owner]
            self.pinned_pages -= count
            if owner in self.pages:
                self.pages.move_to_end(owner)

    def claim(self, owner: Hashable, count: int) -> list[int]:
        """Give pages to an owner that `has_room`. Whole idle owners make way, the least recently used first."""
        self._grow(count)
        while len(self._free) < count:
            self.drop(next(idle for idle in self.pages if idle not in self._pins))
            self.evictions += 1
        self.pages[owner] = [self._free.pop() for _ in range(count)]
        return self.pages[owner]

    def drop(self, owner: Hashable) -> None:
        self._free += reversed(self.pages.pop(owner, []))

    def locate(self, page: int) -> tuple[Buffer, int]:
        """A page's block, and its first slot there."""
        block, index = divmod(page, self._block_pages)
        return self.blocks[block], index * self._format.slots_per_page

    @property
    def _allocated_pages(self) -> int:
        return min(self.size, len(self.blocks) * self._block_pages)

    def _grow(self, wanted: int) -> None:
        """Allocate blocks until `wanted` pages are free, or the tier has its full size."""
        while len(self._free) < wanted and (first := self._allocated_pages) < self.size:
            count, format = min(self._block_pages, self.size - first), self._format
            spec = BufferSpec(
                shape=(count * format.slots_per_page, format.page_width),
                dtype=format.dtype,
                purpose=Purpose.LORA_PAGES,
                memory=self._memory,
                name=f"lora.{self._name}.{len(self.blocks)}",
            )
            self.blocks.append(self._device.allocate(spec))
            self._free[:0] = reversed(range(first, first + count))
            if self.config.init_to_zero:
                self._device.write(self.blocks[-1], np.zeros(spec.shape, spec.numpy_dtype))
