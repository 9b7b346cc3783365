"""The emulated driver must refuse each misuse, and make each missing wait show."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import attrs
import pytest

import tokenplane as tp
from tokenplane_cuda import DriverError, TiledTensorMap, tensor_maps
from tokenplane_cuda.compiler import Unit, compile_unit
from tokenplane_cuda.disk_cache import DiskCache, default_folder
from tokenplane_cuda.driver import Context, api, call
from tokenplane_cuda.launches import Call, Launch, Library, Window, aligned_bytes
from tokenplane_cuda.planning.arguments import ints, pointer

SIZE = 1 << 14


class Bench:
    """A stream, memory of both kinds and a kernel that reads it, in the driver's own terms."""

    def __init__(self, context):
        self.context = context
        self.stream, self.other = (call("cuStreamCreate", 1) for _ in range(2))
        self.event = call("cuEventCreate", 0)
        self.memory, self.pinned = int(call("cuMemAlloc", SIZE)), call("cuMemHostAlloc", SIZE, 0)
        self.host = (ctypes.c_uint8 * SIZE).from_address(self.pinned)
        self.library = Library(90, DiskCache(default_folder()), ExitStack())
        arguments = (pointer(self.memory), ints(SIZE // 16), pointer(self.memory))
        self.call = Call(unit=Unit("peaks.cu"), function="read_memory", grid=(1,), threads=256, arguments=arguments)
        self.launch = self.prepare()

    def prepare(self, window=None, **changes):
        return Launch(self.library, attrs.evolve(self.call, **changes), self.stream, window=window, overlap=False)

    def begin_capture(self):
        call("cuStreamBeginCapture", self.stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)


@pytest.fixture
def bench(plug):
    plug(window_bytes=SIZE // 2)
    call("cuInit", 0)
    context = Context(0)
    with context:
        yield Bench(context)
    context.release()


ILLEGAL_IN_CAPTURE = {
    "allocation": lambda b: call("cuMemAlloc", 16),
    "pinned_allocation": lambda b: call("cuMemHostAlloc", 16, 0),
    "freeing": lambda b: call("cuMemFree", b.memory),
    "synchronous_copy": lambda b: call("cuMemcpy", b.memory, b.pinned, 16),
    "legacy_stream": lambda b: call("cuMemcpyAsync", b.memory, b.pinned, 16, 0),
    "stream_wait": lambda b: call("cuStreamSynchronize", b.stream),
    "event_wait": lambda b: call("cuEventSynchronize", b.event),
    "set_aside": lambda b: call("cuCtxSetLimit", api.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, 0),
}


@pytest.mark.parametrize("misuse", ILLEGAL_IN_CAPTURE)
def test_an_illegal_call_spoils_a_capture_which_must_still_be_ended(bench, misuse):
    bench.begin_capture()
    with pytest.raises(DriverError, match="STREAM_CAPTURE_UNSUPPORTED"):
        ILLEGAL_IN_CAPTURE[misuse](bench)
    for later in (bench.launch.run, lambda: call("cuStreamEndCapture", bench.stream)):
        with pytest.raises(DriverError, match="STREAM_CAPTURE_INVALIDATED"):
            later()
    bench.launch.run()
    call("cuStreamSynchronize", bench.stream)


def test_a_capture_ends_only_on_its_own_thread_and_stream(bench):
    def end():
        with bench.context:
            call("cuStreamEndCapture", bench.stream)

    bench.begin_capture()
    with ThreadPoolExecutor(1) as thread, pytest.raises(DriverError, match="WRONG_THREAD"):
        thread.submit(end).result()
    with pytest.raises(DriverError, match="ILLEGAL_STATE"):
        call("cuStreamEndCapture", bench.other)
    end()


def test_a_capture_runs_nothing_and_freezes_the_arguments(bench):
    bench.begin_capture()
    bench.launch.run()
    executable = call("cuGraphInstantiate", call("cuStreamEndCapture", bench.stream), 0)
    bench.launch._values[0][:] = 0  # A null pointer, which only a new launch sees.
    call("cuGraphLaunch", executable, bench.stream)
    call("cuStreamSynchronize", bench.stream)
    bench.launch.run()
    with pytest.raises(tp.DeviceLostError, match="out of bounds"):
        call("cuStreamSynchronize", bench.stream)


def with_config(launch, **fields):
    for name, value in fields.items():
        setattr(launch._config, name, value)
    launch.run()


REFUSED = {
    "past MAX_ACCESS_POLICY_WINDOW_SIZE": lambda b: b.prepare(Window(b.memory, SIZE, 0.5)).run(),
    "not within device or pinned memory": lambda b: b.prepare(Window(b.memory + SIZE - 16, 32, 0.5)).run(),
    "hit ratio": lambda b: b.prepare(Window(b.memory, 16, 1.5)).run(),
    "past MAX_PERSISTING_L2_CACHE_SIZE": lambda b: call("cuCtxSetLimit", api.CUlimit(6), 1 << 40),
    "the grid .2147483648, 1, 1": lambda b: with_config(b.launch, gridDimX=2**31),
    "the grid .1, 65536, 1": lambda b: with_config(b.launch, gridDimY=65_536),
    "the grid .1, 1, 65536": lambda b: with_config(b.launch, gridDimZ=65_536),
    "opt-in": lambda b: with_config(b.launch, sharedMemBytes=(48 << 10) + 1),
    "less shared memory": lambda b: b.prepare(shared_bytes=228 << 10),
    "1 to 1024 threads": lambda b: b.prepare(threads=1056).run(),
    "NO_BINARY_FOR_GPU": lambda b: call("cuModuleLoadData", compile_unit(Unit("peaks.cu"), 80).cubin),
    "no live Memory": lambda b: [call("cuMemFree", b.memory) for _ in range(2)],
    "INVALID_VALUE": lambda b: call("cuMemcpyAsync", b.memory + 1, b.pinned, SIZE, b.stream),
    "no context is current": lambda b: ThreadPoolExecutor(1).submit(call, "cuMemAlloc", 16).result(),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_call_past_a_documented_limit_is_refused(bench, words):
    with pytest.raises(DriverError, match=words):
        REFUSED[words](bench)


def test_a_tensor_map_must_be_aligned(bench, monkeypatch):
    monkeypatch.setattr(tensor_maps, "aligned_bytes", lambda size: aligned_bytes(size + 32)[32:])
    with pytest.raises(DriverError, match="not aligned to 64 bytes"):
        TiledTensorMap(address=bench.memory, dtype="uint8", shape=(16,), strides=(1,), box=(16,)).encode()


def test_work_runs_only_when_it_is_waited_for_and_new_memory_is_nan(bench):
    call("cuMemsetD8Async", bench.memory, 7, SIZE, bench.stream)
    call("cuEventRecord", bench.event, bench.stream)
    for waits, expected in ((False, 0xFF), (True, 7)):
        bench.host[0] = 0
        if waits:
            call("cuStreamWaitEvent", bench.other, bench.event, 0)
        call("cuMemcpyAsync", bench.pinned, bench.memory, SIZE, bench.other)
        assert bench.host[0] == 0
        call("cuStreamSynchronize", bench.other)
        assert bench.host[0] == expected


def test_memory_that_is_freed_under_queued_work_faults_for_good(bench):
    bench.launch.run()
    call("cuMemFree", bench.memory)
    for name, argument in (("cuStreamSynchronize", bench.stream), ("cuMemAlloc", 16)):
        with pytest.raises(tp.DeviceLostError, match="freed"):
            call(name, argument)
