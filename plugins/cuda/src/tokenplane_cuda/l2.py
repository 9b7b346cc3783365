"""L2 policies: a set-aside that belongs to the context, and a window on each launch that uses the policy's buffer."""

import threading
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import attrs

import tokenplane as tp
from tokenplane_cuda.cards import Card
from tokenplane_cuda.driver import DriverError, api, call
from tokenplane_cuda.launches import Window
from tokenplane_cuda.memory import Storage

_LIMIT = api.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE


class _SetAside:
    """The requests on one context, from every open device and thread. The newest that is left decides."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: dict[object, int] = {}
        self._before = 0

    def request(self, owner: object, size: int) -> int:
        """What the driver granted. `withdraw` must follow, even if this raises."""
        with self._lock:
            if not self._requests:
                self._before = call("cuCtxGetLimit", _LIMIT)
            self._requests[owner] = size
            _set_limit(size)
            return int(call("cuCtxGetLimit", _LIMIT))

    def withdraw(self, owner: object) -> None:
        with self._lock:
            if self._requests.pop(owner, None) is not None:
                _set_limit(next(reversed(self._requests.values()), self._before))


_SET_ASIDES: defaultdict[int, _SetAside] = defaultdict(_SetAside)  # By card, since each has one primary context.
_SET_ASIDES_LOCK = threading.Lock()


@attrs.frozen(eq=False)
class _Applied:
    buffer: tp.Buffer | None = None
    grant: tp.L2Grant = attrs.Factory(tp.L2Grant)
    window: Window | None = None
    undo: ExitStack = attrs.Factory(ExitStack)


class Policies:
    """One device's stack of policies."""

    def __init__(self, card: Card, stream: Any) -> None:
        self._card = card
        self._stream = stream
        self._stack = [_Applied()]
        with _SET_ASIDES_LOCK:
            self._set_aside = _SET_ASIDES[card.index]

    def apply(self, policy: tp.L2Policy) -> tp.L2Grant:
        storage: Storage = policy.buffer.handle
        offset = policy.start * storage.layout.row_bytes
        size = min(policy.nbytes, storage.layout.nbytes - offset, self._card.window_bytes)
        wanted = min(size if policy.set_aside_bytes is None else policy.set_aside_bytes, self._card.persisting_bytes)
        applied = _Applied(policy.buffer)
        with ExitStack() as undo:
            if size and wanted and policy.buffer.spec.memory == "device":
                undo.callback(self._set_aside.withdraw, undo)
                if granted := min(self._set_aside.request(undo, wanted), self._card.persisting_bytes):
                    ratio = min(1.0, granted / size) if policy.hit_ratio == "auto" else policy.hit_ratio
                    undo.callback(self._demote)
                    grant = tp.L2Grant(window_bytes=size, set_aside_bytes=granted, hit_ratio=ratio)
                    applied = _Applied(
                        policy.buffer, grant, Window(storage.address + offset, size, ratio), undo.pop_all()
                    )
        self._stack.append(applied)
        return applied.grant

    def restore(self) -> None:
        self._stack.pop().undo.close()

    def close(self) -> None:
        """Core leaves no policy but on a lost device, whose requests must not outlive it."""
        with ExitStack() as steps:
            for _ in self._stack[1:]:
                steps.callback(self.restore)

    def state(self) -> tp.L2State:
        grant, capacity = self._stack[-1].grant, self._card.persisting_bytes
        return tp.L2State(
            capacity_bytes=capacity,
            set_aside_bytes=min(call("cuCtxGetLimit", _LIMIT), capacity) if capacity else 0,
            window_bytes=grant.window_bytes,
            hit_ratio=grant.hit_ratio,
        )

    def window_for(self, buffers: Collection[tp.Buffer]) -> Window | None:
        """A launch has one window: that of the innermost policy over any of its buffers."""
        return next((applied.window for applied in reversed(self._stack) if applied.buffer in buffers), None)

    def _demote(self) -> None:
        call("cuStreamSynchronize", self._stream)  # Queued work would make lines persist again.
        call("cuCtxResetPersistingL2Cache")


def _set_limit(size: int) -> None:
    try:
        call("cuCtxSetLimit", _LIMIT, size)
    except DriverError as error:
        # Under MPS the set-aside is fixed when its server starts. What it is, is read back.
        if error.status not in ("CUDA_ERROR_UNSUPPORTED_LIMIT", "CUDA_ERROR_NOT_SUPPORTED", "CUDA_ERROR_NOT_PERMITTED"):
            raise
