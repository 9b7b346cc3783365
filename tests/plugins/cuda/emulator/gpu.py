"""The emulated card, and all the state that its driver keeps."""

import itertools
import threading
from collections import defaultdict, deque
from typing import Any, TypeVar

import attrs

Kind = TypeVar("Kind")


class Refusal(Exception):
    """A call fails. `status` is a name from cuda.h, without its CUDA_ERROR_."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def require(holds: object, reason: str, status: str = "INVALID_VALUE") -> None:
    if not holds:
        raise Refusal(status, reason)


@attrs.define(kw_only=True)
class Gpu:
    """By default it has the figures of an H100."""

    capability: int = 90
    driver_version: int = 13_000
    multiprocessors: int = 132
    memory_bytes: int = 80 << 30
    shared_bytes: int = 227 << 10
    l2_bytes: int = 50 << 20
    persisting_bytes: int = 30 << 20
    """0 under MIG."""
    window_bytes: int = 128 << 20
    set_aside: int = 0
    under_mps: bool = False
    """The set-aside is then fixed."""
    last_blocks: int | None = None
    """Run only this many blocks from the end of each grid, for a kernel that would take too long whole."""

    # What tests may look at, or set
    calls: deque[str] = attrs.Factory(lambda: deque(maxlen=10_000))
    kernels_run: deque[Any] = attrs.Factory(lambda: deque(maxlen=10_000))
    failures: dict[str, list[str | None]] = attrs.Factory(dict)
    """For a function's name, the statuses of its next calls. None lets one through."""
    leaked: list[object] = attrs.Factory(list)
    """What was still there when the context was last destroyed."""
    persisting_lines: bool = False

    initialized: bool = False
    retained: int = 0
    fault: Refusal | None = None
    """Once a kernel has faulted, all work in the process fails with it. Releasing the context does not clear it."""
    objects: dict[int, Any] = attrs.Factory(dict)
    """By handle. Memory goes by its address."""
    depths: defaultdict[int, int] = attrs.Factory(lambda: defaultdict(int))
    """How often each thread has pushed the context."""
    captures: dict[int, Any] = attrs.Factory(dict)
    """The capture that each thread has begun."""
    _handles: "itertools.count[int]" = attrs.field(init=False, factory=lambda: itertools.count(0x1000, 0x10))

    def add(self, created: object) -> int:
        handle = next(self._handles)
        self.objects[handle] = created
        return handle

    def get(self, handle: int, kind: type[Kind]) -> Kind:
        found = self.objects.get(handle)
        if not isinstance(found, kind):
            raise Refusal("INVALID_HANDLE", f"{handle:#x} is no live {kind.__name__}")
        return found

    def remove(self, handle: int, kind: type[Kind]) -> Kind:
        found = self.get(handle, kind)
        del self.objects[handle]
        return found

    def every(self, kind: type[Kind]) -> list[Kind]:
        return [found for found in self.objects.values() if isinstance(found, kind)]

    def repeat_fault(self) -> None:
        if self.fault:
            raise Refusal(self.fault.status, str(self.fault))

    def forbid_during_capture(self, what: str) -> None:
        if capture := self.captures.get(threading.get_ident()):
            capture.spoiled = True
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED", f"{what} is illegal during a capture")
