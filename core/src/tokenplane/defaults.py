"""Core's answers to the hooks that a backend leaves out."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import pluggy

from tokenplane.buffers import Array, Buffer, MemoryInfo
from tokenplane.capabilities import Capabilities
from tokenplane.handles import Launch
from tokenplane.hookspecs import hookimpl
from tokenplane.l2 import L2Grant, L2State
from tokenplane.paging import PageGeometry, PageTableLayout, PageTableRequest, PageTableUse
from tokenplane.quantization import QuantFormat, QuantizedArray
from tokenplane.rounding import quantize
from tokenplane.tracing import Step

ASSUMED_MEMORY_BYTES = 4 << 30
"""The size that core assumes for a memory whose backend neither reports nor declares it."""


class Defaults:
    """Registered first, so asked last."""

    def __init__(self, hooks: pluggy.HookRelay) -> None:
        self._hooks = hooks

    @hookimpl
    def copy(self, source: Buffer, target: Buffer, source_start: int, target_start: int, count: int) -> bool:
        rows = self._hooks.read(buffer=source, start=source_start, stop=source_start + count)
        self._hooks.write(buffer=target, data=rows, start=target_start)
        return True

    @hookimpl
    def quantize_matrix(self, matrix: Array, format: QuantFormat) -> QuantizedArray:
        return quantize(matrix, format)

    @hookimpl
    def resolve_page_layout(self, geometry: PageGeometry) -> PageTableLayout:
        return PageTableLayout.resolve(**attrs.asdict(geometry))

    @hookimpl
    def spare_blocks(self) -> int:
        return 0

    @hookimpl
    def fill_page_table(self, request: PageTableRequest) -> Array:
        return request.table(-1 if request.use is PageTableUse.PREFILL_WRITE else 0)

    @hookimpl
    def capture_trace(self, step: Step) -> Step:
        return step

    @hookimpl
    def apply_l2_policy(self) -> L2Grant:
        return L2Grant()

    @hookimpl
    def l2_state(self) -> L2State:
        return L2State()


class MemoryCounter:
    """Answers `memory_info` for a backend that has no such hook, by counting what is allocated."""

    def __init__(self, capabilities: Capabilities, buffers: Iterable[Buffer]) -> None:
        self._capabilities = capabilities
        self._buffers = buffers  # The device's own collection, which it keeps up to date.

    @hookimpl(trylast=True)
    def memory_info(self, memory: str) -> MemoryInfo:
        declared = self._capabilities.memory_bytes if memory == "device" else None
        total = declared or ASSUMED_MEMORY_BYTES
        specs = [buffer.spec for buffer in self._buffers if buffer.spec.memory == memory]
        used = sum(self._capabilities.stored_bytes(spec) for spec in specs)
        return MemoryInfo(total=total, free=max(0, total - used))


class Relauncher:
    """Replays the records that are only a `Step`. Asked before the backend, which never sees one."""

    def __init__(self) -> None:
        self.launches: WeakKeyDictionary[Step, list[Launch]] = WeakKeyDictionary()
        """Each such step's launches, as they were routed when it was captured."""

    @hookimpl
    def replay_trace(self, record: Any) -> bool | None:
        if not isinstance(record, Step):
            return None
        for launch in self.launches[record]:
            launch.hook(kernel=launch.kernel)
        return True

    @hookimpl
    def release_trace(self, record: Any) -> bool | None:
        return isinstance(record, Step) or None
