"""Core's answers to the hooks that a backend leaves out."""

from typing import Any

import attrs
import pluggy

from tokenplane.buffers import Array, Buffer
from tokenplane.hookspecs import hookimpl
from tokenplane.l2 import L2Grant, L2State
from tokenplane.paging import PageGeometry, PageTableLayout, PageTableRequest, PageTableUse
from tokenplane.tracing import Step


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


class Relauncher:
    """Replays the records that are only a `Step`. Asked before the backend, which never sees one."""

    def __init__(self, hooks: pluggy.HookRelay) -> None:
        self._hooks = hooks

    @hookimpl
    def replay_trace(self, record: Any) -> bool | None:
        if not isinstance(record, Step):
            return None
        for kernel in record.kernels:
            self._hooks.launch(kernel=kernel)
        return True

    @hookimpl
    def release_trace(self, record: Any) -> bool | None:
        return isinstance(record, Step) or None
