"""The driver's calls for streams, events, capture and graphs.

Work runs as late as it may: only when something waits for it. So a missing wait shows as stale data.
"""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable

import attrs

from tests.plugins.cuda.emulator.entry_points import entry
from tests.plugins.cuda.emulator.gpu import Gpu, Refusal, require
from tokenplane_cuda.driver import api

Work = Callable[[], None]


@attrs.define
class Graph:
    nodes: list[Work] = attrs.Factory(list)
    spoiled: bool = False


@attrs.frozen
class Executable:
    nodes: tuple[Work, ...]


@attrs.define
class Stream:
    gpu: Gpu
    capture: Graph | None = None
    submitted: int = 0
    _queue: deque[Work] = attrs.Factory(deque)

    def submit(self, work: Work) -> None:
        if self.capture is not None:
            require(not self.capture.spoiled, "an earlier call spoiled the capture", "STREAM_CAPTURE_INVALIDATED")
            self.capture.nodes.append(work)
        else:
            self._queue.append(work)
            self.submitted += 1

    def has_run(self, count: int) -> bool:
        return self.submitted - len(self._queue) >= count

    def run(self, count: int) -> None:
        """Run the first `count` things that were ever submitted. A fault among them ends all work in the process."""
        try:
            while not self.has_run(count):
                self._queue.popleft()()
        except Refusal as fault:
            self.gpu.fault = fault
            raise

    def forbid_capture(self, what: str) -> None:
        if self.capture is not None:
            self.capture.spoiled = True
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED", f"{what} is illegal on a stream that is capturing")


@attrs.define
class Event:
    timed: bool
    place: tuple[Stream, int] | None = None
    seconds: float = 0.0


def stream_of(gpu: Gpu, handle: int) -> Stream:
    if handle in (0, 1):
        gpu.forbid_during_capture("the legacy stream")
        raise Refusal("NOT_SUPPORTED", "the legacy stream is not emulated")
    return gpu.get(handle, Stream)


@entry("Qu")
def cuStreamCreate(gpu: Gpu, flags: int) -> int:
    return gpu.add(Stream(gpu))


@entry("q")
def cuStreamDestroy(gpu: Gpu, handle: int) -> None:
    stream = gpu.remove(handle, Stream)
    stream.run(stream.submitted)


@entry("q", capturable=False)
def cuStreamSynchronize(gpu: Gpu, handle: int) -> None:
    stream = stream_of(gpu, handle)
    stream.forbid_capture("a wait")
    stream.run(stream.submitted)


@entry("qqu")
def cuStreamWaitEvent(gpu: Gpu, handle: int, event: int, flags: int) -> None:
    stream = stream_of(gpu, handle)
    stream.forbid_capture("waiting for an event from outside the capture")
    if place := gpu.get(event, Event).place:
        stream.submit(lambda: place[0].run(place[1]))


@entry("qiq")
def cuStreamSetAttribute(gpu: Gpu, handle: int, attribute: int, value: int) -> None:
    """That captured nodes inherit a stream's attributes is not documented, so here nothing does."""
    stream_of(gpu, handle)


@entry("Qu")
def cuEventCreate(gpu: Gpu, flags: int) -> int:
    return gpu.add(Event(timed=not flags & api.CUevent_flags.CU_EVENT_DISABLE_TIMING))


@entry("q")
def cuEventDestroy(gpu: Gpu, handle: int) -> None:
    gpu.remove(handle, Event)


@entry("qq")
def cuEventRecord(gpu: Gpu, handle: int, on: int) -> None:
    event, stream = gpu.get(handle, Event), stream_of(gpu, on)
    require(stream.capture is None, "events in a capture are not emulated", "NOT_SUPPORTED")
    stream.submit(lambda: setattr(event, "seconds", time.perf_counter()))
    event.place = stream, stream.submitted


@entry("q", capturable=False)
def cuEventSynchronize(gpu: Gpu, handle: int) -> None:
    if place := gpu.get(handle, Event).place:
        place[0].run(place[1])


@entry("q", capturable=False)
def cuEventQuery(gpu: Gpu, handle: int) -> None:
    """The first answer is "not ready", and the work is then done, so that polling ends."""
    place = gpu.get(handle, Event).place
    if place and not place[0].has_run(place[1]):
        place[0].run(place[1])
        raise Refusal("NOT_READY", "the event's work is still queued")


@entry("Fqq")
def cuEventElapsedTime(gpu: Gpu, first: int, second: int) -> float:
    start, stop = gpu.get(first, Event), gpu.get(second, Event)
    for event in (start, stop):
        require(event.timed and event.place, "an event is not timed, or not recorded", "INVALID_HANDLE")
        require(event.place and event.place[0].has_run(event.place[1]), "an event is still queued", "NOT_READY")
    return 1000 * (stop.seconds - start.seconds)


@entry("qi")
def cuStreamBeginCapture(gpu: Gpu, handle: int, mode: int) -> None:
    require(handle > 1, "the legacy stream cannot capture", "STREAM_CAPTURE_UNSUPPORTED")
    stream = stream_of(gpu, handle)
    require(stream.capture is None, "the stream is capturing already", "ILLEGAL_STATE")
    stream.capture = gpu.captures[threading.get_ident()] = Graph()


@entry("qQ")
def cuStreamEndCapture(gpu: Gpu, handle: int) -> int:
    stream = stream_of(gpu, handle)
    graph = stream.capture
    if graph is None:
        raise Refusal("ILLEGAL_STATE", "the stream is not capturing")
    mine = gpu.captures.get(threading.get_ident()) is graph
    require(mine, "another thread began the capture", "STREAM_CAPTURE_WRONG_THREAD")
    del gpu.captures[threading.get_ident()]
    stream.capture = None
    require(not graph.spoiled, "an earlier call spoiled the capture", "STREAM_CAPTURE_INVALIDATED")
    return gpu.add(graph)


@entry("qqQ")
def cuGraphGetNodes(gpu: Gpu, handle: int, nodes: int) -> int:
    """A node's handle is its graph's, plus its index in the high bits."""
    count = len(gpu.get(handle, Graph).nodes)
    if nodes:
        (ctypes.c_uint64 * count).from_address(nodes)[:] = [handle + (index << 32) for index in range(count)]
    return count


@entry("q")
def cuGraphDestroy(gpu: Gpu, handle: int) -> None:
    gpu.remove(handle, Graph)


@entry("Qqq", capturable=False)
def cuGraphInstantiateWithFlags(gpu: Gpu, handle: int, flags: int) -> int:
    return gpu.add(Executable(tuple(gpu.get(handle, Graph).nodes)))


@entry("qq")
def cuGraphLaunch(gpu: Gpu, handle: int, on: int) -> None:
    executable, stream = gpu.get(handle, Executable), stream_of(gpu, on)
    stream.forbid_capture("launching a graph")
    for node in executable.nodes:
        stream.submit(node)


@entry("q")
def cuGraphExecDestroy(gpu: Gpu, handle: int) -> None:
    gpu.remove(handle, Executable)
