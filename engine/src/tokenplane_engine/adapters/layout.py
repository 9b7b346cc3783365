"""Lays an adapter's modules out in pages, and chooses the sizes of the pages and the tiers.

A page has `slots_per_page` slots of `page_width` elements. A block is one buffer that holds several pages.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from tokenplane import DTYPES, Array, Device, InvalidInputError, LoraCacheConfig, OutOfMemoryError, UnsupportedError
from tokenplane_engine.adapters.adapter import Adapter
from tokenplane_engine.device_limits import free_memory, most_that_fit, past_the_limit

_USUAL_RANK = 8
_HOST_ADAPTERS = 1024
_SHARE_OF_MEMORY = 0.25
_TABLE_ENTRY_BYTES = 4
_TINY_IN_FLOAT16 = 2.0**-10
"""In a matrix with no larger value, many values would be subnormal in float16, and lose their bits."""
_SHARED_FIELDS = ("dtype", "slots_per_page", "page_width")


class Placement(NamedTuple):
    """Says where each of an adapter's modules lies in its pages."""

    starts: list[tuple[int, int]]
    """Each module's page, counted from the adapter's first, and its first slot there."""
    used: list[int]
    """How many slots of each page are in use."""


class Packed(NamedTuple):
    """Holds an adapter's weights, laid out as pages."""

    pages: list[Array]
    """Each page's used slots."""
    scales: list[float]
    """The factor for each module's product."""


@attrs.frozen(kw_only=True)
class PageFormat:
    """Describes the pages, which are the same in both tiers."""

    dtype: str
    slots_per_page: int
    page_width: int

    @property
    def page_bytes(self) -> int:
        """The size of one page."""
        return self.slots_per_page * self.page_width * DTYPES[self.dtype].itemsize

    def place(self, sizes: Iterable[int]) -> Placement:
        """Lay out modules of these sizes, in order. One that does not fit in the rest of a page starts the next."""
        placement = Placement([], [])
        for size in sizes:
            slots = math.ceil(size / self.page_width)
            if slots > self.slots_per_page:
                raise InvalidInputError(
                    f"a module of {size:,} elements takes {slots:,} slots of page_width {self.page_width}, "
                    f"but slots_per_page is {self.slots_per_page}"
                )
            if not placement.used or placement.used[-1] + slots > self.slots_per_page:
                placement.used.append(0)
            placement.starts.append((len(placement.used) - 1, placement.used[-1]))
            placement.used[-1] += slots
        return placement

    def pack(self, adapter: Adapter, placement: Placement) -> Packed:
        """Read an adapter's weights into pages. Each module is its `a`, followed by the transpose of its `b`."""
        scales = []
        pages = [np.zeros((slots, self.page_width), DTYPES[self.dtype]) for slots in placement.used]
        for weights, (page, slot) in zip(adapter.modules, placement.starts, strict=True):
            a = adapter.read(weights.a, self.dtype)
            b = adapter.read(weights.b, self.dtype)
            a, a_factor = self._rescale(a)
            b, b_factor = self._rescale(b[weights.rows])
            scales.append(weights.scale * a_factor * b_factor)
            elements = np.concatenate([a, b.T], axis=None)
            start = slot * self.page_width
            pages[page].reshape(-1)[start : start + len(elements)] = elements
        if adapter.save:
            adapter.save.check_unchanged()
        return Packed(pages, scales)

    def _rescale(self, matrix: Array) -> tuple[Array, float]:
        """Split a matrix into float32 values that a page can hold, and the power of two that multiplies them."""
        values = matrix.astype(np.float32, copy=False)
        largest = float(np.abs(values).max())
        if self.dtype != "float16" or largest >= _TINY_IN_FLOAT16:
            return values, 1.0
        _, exponent = math.frexp(largest)
        return np.ldexp(values, -exponent), 2.0**exponent


class TierPlan(NamedTuple):
    """Says how large one tier is, and where it lives."""

    config: LoraCacheConfig
    """The tier's settings, with every default filled in."""
    memory: str
    """The backend's memory that holds it."""
    on_demand: bool
    """Whether a block is only allocated when its first page is needed."""


def plan_tiers(
    device: Device, given: Sequence[LoraCacheConfig], widths: Sequence[int], max_rank: int, max_sequences: int
) -> tuple[PageFormat, TierPlan, TierPlan]:
    """Return the page format and the plans of the host tier and the device tier.

    `given` is the user's settings, and `widths` has each module's inputs plus outputs.
    """
    page_format = _choose_format(device, given, widths, max_rank)
    adapter_pages = len(page_format.place(max_rank * width for width in widths).used)  # Of the largest adapter.

    def plan(*, on_device: bool) -> TierPlan:
        config, memory = _choose_memory(device, given, on_device=on_device)
        free = free_memory(device, memory)
        affordable = int(free.size * _SHARE_OF_MEMORY) // page_format.page_bytes
        may_allocate_later = memory != "device" or device.capabilities.capture_anytime
        on_demand = config.total_num_pages is None and not on_device and may_allocate_later
        adapters = _HOST_ADAPTERS if on_demand else max_sequences
        pages = config.total_num_pages or max(adapter_pages, min(affordable, adapters * adapter_pages))
        if on_device:
            pages = _pages_within_tables(device, config, pages, adapter_pages, len(widths))
        if pages < adapter_pages:
            raise InvalidInputError(
                f"lora_cache: total_num_pages {pages} of {config.memory_type} memory cannot hold one adapter of "
                f"max_lora_rank {max_rank}: use {adapter_pages} or more"
            )
        tier_bytes = pages * page_format.page_bytes
        if free.lacks(tier_bytes):
            raise OutOfMemoryError(
                f"lora_cache: {pages:,} pages need {tier_bytes / 1e6:,.1f} MB of {memory} memory, but "
                f"{device.name} has {free.size / 1e6:,.1f} MB free: lower total_num_pages or max_lora_rank"
            )
        block = _pages_per_block(device, config, page_format, pages, default=8 if on_device else 24)
        resolved = attrs.evolve(config, total_num_pages=pages, max_pages_per_block=block, **attrs.asdict(page_format))
        return TierPlan(resolved, memory, on_demand)

    streams = max((config.num_copy_streams for config in given), default=1)
    most = max(1, device.capabilities.copy_streams)
    if streams > most:
        raise UnsupportedError(f"num_copy_streams {streams} is not supported by {device.name}: use {most} or less")
    return page_format, plan(on_device=False), plan(on_device=True)


def _choose_memory(device: Device, given: Sequence[LoraCacheConfig], *, on_device: bool) -> tuple[LoraCacheConfig, str]:
    """Return one tier's settings, which are the user's if given, and the backend's memory that holds it."""
    for config in given:
        if (config.memory_type == "device") == on_device:
            return config, config.memory_type
    if on_device:
        return LoraCacheConfig(memory_type="device"), "device"
    if "pinned" in device.capabilities.memories:
        return LoraCacheConfig(memory_type="pinned"), "pinned"
    memory = "host" if "host" in device.capabilities.memories else "device"
    return LoraCacheConfig(memory_type="host"), memory


def _pages_within_tables(device: Device, config: LoraCacheConfig, pages: int, least: int, modules: int) -> int:
    """Return how many of `pages` the device tier can have, given that its tables need a row for each page."""
    most = most_that_fit(device, modules * _TABLE_ENTRY_BYTES, pages)
    if most < min(pages, least):
        raise past_the_limit(device, f"lora_cache: an adapter of {least} pages", "lower max_lora_rank")
    if most < pages and config.total_num_pages:
        raise past_the_limit(device, f"lora_cache: total_num_pages {pages}", f"use {most} or less")
    return most


def _pages_per_block(
    device: Device, config: LoraCacheConfig, page_format: PageFormat, pages: int, *, default: int
) -> int:
    """Return how many pages a block has, within the device's limit on the size of one buffer."""
    asked = config.max_pages_per_block
    if asked is None:
        return most_that_fit(device, page_format.page_bytes, default)
    most = most_that_fit(device, page_format.page_bytes, asked)
    if most < min(asked, pages):
        raise past_the_limit(device, f"lora_cache: max_pages_per_block {asked}", f"use {most} or less")
    return asked


def _choose_format(
    device: Device, given: Sequence[LoraCacheConfig], widths: Sequence[int], max_rank: int
) -> PageFormat:
    """Return the user's page format, with defaults for which one page holds an adapter of the usual rank."""
    chosen: dict[str, Any] = {}
    for name in _SHARED_FIELDS:
        values = {getattr(config, name) for config in given} - {None}
        if len(values) > 1:
            raise InvalidInputError(f"lora_cache: the tiers must have one {name}, not {sorted(values)}")
        chosen[name] = next(iter(values), None)
    dtypes = device.capabilities.weight_dtypes
    dtype = chosen["dtype"] or ("float16" if "float16" in dtypes else dtypes[0])
    page_width = chosen["page_width"] or min(widths)
    usual_rank = min(_USUAL_RANK, max_rank)
    usual_adapter = sum(math.ceil(usual_rank * width / page_width) for width in widths)
    largest_module = math.ceil(max_rank * max(widths) / page_width)
    wanted = chosen["slots_per_page"] or max(usual_adapter, largest_module)
    slots = most_that_fit(device, page_width * DTYPES[dtype].itemsize, wanted)
    if not slots and chosen["page_width"]:
        raise past_the_limit(device, f"lora_cache: page_width {page_width}", "use a smaller one")
    if slots < wanted and chosen["slots_per_page"]:
        raise past_the_limit(device, f"lora_cache: slots_per_page {wanted}", f"use {slots} or less")
    if slots < min(wanted, largest_module):  # A module never crosses a page.
        raise past_the_limit(device, f"max_lora_rank {max_rank}", f"use {slots * page_width // max(widths)} or less")
    return PageFormat(dtype=dtype, slots_per_page=slots, page_width=page_width)
