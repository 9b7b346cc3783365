"""Turns a kernel into launches, and a step into a graph of them."""

from collections.abc import Sequence

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.graphs import Graph
from tokenplane_cuda.launches import Call, Launch
from tokenplane_cuda.planning import plan, workspace_wanted
from tokenplane_cuda.planning.folding import Folded, fold
from tokenplane_cuda.session import Session

_REMEMBERED_KERNELS = 1 << 14


class Launcher:
    """It is used inside `with session.context`."""

    def __init__(self, session: Session, *, fuse: bool) -> None:
        self._session = session
        self._fuse = fuse
        self._launches: dict[int, tuple[kernels.Kernel, list[Launch]]] = {}  # By the kernel's identity.

    def prepare(self, kernel: kernels.Kernel) -> list[Launch]:
        """The launches of one kernel. They are remembered until `forget`."""
        if id(kernel) not in self._launches:
            if len(self._launches) == _REMEMBERED_KERNELS:
                self.forget()
            calls = plan(kernel, self._session.site_for(workspace_wanted(kernel)))
            self._launches[id(kernel)] = kernel, self._ready(calls, kernel.buffers, kernel.writes)
        return self._launches[id(kernel)][1]

    def capture(self, step: tp.Step) -> Graph:
        launches: list[Launch] = []
        for part in fold(step, self._session.site_for(0)) if self._fuse else step.kernels:
            if isinstance(part, Folded):
                launches += self._ready(part.calls, part.buffers, part.writes)
            else:
                launches += self.prepare(part)
        return Graph(launches, self._session.streams.main)

    def forget(self) -> None:
        """Call this when a buffer is freed or a policy changes, since launches hold addresses and windows."""
        self._launches.clear()

    def _ready(self, calls: list[Call], buffers: Sequence[tp.Buffer], writes: Sequence[tp.Buffer]) -> list[Launch]:
        for buffer in writes:
            self._session.inputs.note_device_write(buffer.handle.address)
        window = self._session.policies.window_for(buffers)
        return [self._session.prepare(planned, window) for planned in calls]
