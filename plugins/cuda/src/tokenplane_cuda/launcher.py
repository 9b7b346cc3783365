"""Turns a kernel into launches, and a step into a graph of them."""

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.graphs import Graph
from tokenplane_cuda.launches import Launch
from tokenplane_cuda.planning import plan, workspace_wanted
from tokenplane_cuda.session import Session

_REMEMBERED_KERNELS = 1 << 14


class Launcher:
    """It is used inside `with session.context`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._launches: dict[int, tuple[kernels.Kernel, list[Launch]]] = {}  # By the kernel's identity.

    def prepare(self, kernel: kernels.Kernel) -> list[Launch]:
        """The launches of one kernel. They are remembered until `forget`."""
        if id(kernel) not in self._launches:
            if len(self._launches) == _REMEMBERED_KERNELS:
                self.forget()
            session = self._session
            calls = plan(kernel, session.site_for(workspace_wanted(kernel)))
            for buffer in kernel.writes:
                session.inputs.note_device_write(buffer.handle.address)
            window = session.policies.window_for(kernel.buffers)
            self._launches[id(kernel)] = kernel, [session.prepare(planned, window) for planned in calls]
        return self._launches[id(kernel)][1]

    def capture(self, step: tp.Step) -> Graph:
        launches = [launch for kernel in step.kernels for launch in self.prepare(kernel)]
        return Graph(launches, self._session.streams.main)

    def forget(self) -> None:
        """Call this when a buffer is freed or a policy changes, since launches hold addresses and windows."""
        self._launches.clear()
