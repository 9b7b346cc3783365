"""Each failure of the driver becomes an error that names the call, and leaves nothing behind."""

import threading
from collections import Counter

import attrs
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import assert_usable, doubling, filled
from tokenplane_cuda import DriverError, compiler, launches
from tokenplane_cuda.planning import PLANNERS

# When one of these fails, what it was to give back is still held.
GIVING_BACK = ("Destroy", "Free", "Unload", "Release", "PopCurrent")
# Every status of which cuda.h 13.0 says that the process must be ended and started again.
NEEDS_A_NEW_PROCESS = (
    "CONTAINED", "ILLEGAL_ADDRESS", "LAUNCH_TIMEOUT", "HARDWARE_STACK_ERROR", "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "INVALID_PC", "LAUNCH_FAILED", "TENSOR_MEMORY_LEAK",
    "MPS_CLIENT_TERMINATED", "EXTERNAL_DEVICE",
)  # fmt: skip


def out_of_bounds(device):
    """A kernel that reads past the end of its input."""
    kernel = doubling(device)
    kernel.x.handle = attrs.evolve(kernel.x.handle, address=kernel.x.handle.address + 16)
    return kernel


def whole_life():
    with tp.open_device("cuda") as device:
        kernel = doubling(device)
        pinned = filled(device, 0, memory="pinned")
        device.launch(kernel)
        with device.l2_policy(tp.L2Policy(buffer=kernel.x)), device.capture([kernel]) as trace:
            device.replay(trace)
        event = device.copy(kernel.out, pinned, stream=0)
        device.is_done(event)
        device.wait(event)
        device.read(pinned)


def test_every_call_in_a_devices_life_is_checked_and_named(plug):
    gpu = plug()
    whole_life()
    # A capture that fails to end has a test of its own, since a planted failure would leave it open.
    counts = Counter(name for name in gpu.calls if name not in ("cuGetErrorString", "cuStreamEndCapture"))
    assert len(counts) > 35
    for name, count in counts.items():
        for earlier in {0, count - 1}:
            # A cached cubin that is refused once is compiled again.
            gpu = plug(failures={name: [None] * earlier + ["OPERATING_SYSTEM"] * (1 + (name == "cuModuleLoadData"))})
            with pytest.raises(
                tp.TokenplaneError, match=f"{name.removesuffix('WithFlags')} failed with CUDA_ERROR_OPER"
            ):
                whole_life()
            if not earlier and not any(word in name for word in GIVING_BACK):
                assert (name, gpu.retained, gpu.leaked, gpu.depths[threading.get_ident()]) == (name, 0, [], 0)


def test_out_of_memory_says_how_much_and_harms_nothing(plug):
    plug(memory_bytes=32 << 20)
    with tp.open_device("cuda") as device:
        with pytest.raises(tp.OutOfMemoryError, match=r"no room for big .* needs 67,108,864 bytes .* [\d,]+ are free"):
            device.allocate(tp.BufferSpec(shape=(4096, 4096), name="big"))
        assert_usable(device)


def test_a_card_too_full_to_open_is_out_of_memory(plug):
    gpu = plug(memory_bytes=4 << 20)
    with pytest.raises(tp.OutOfMemoryError, match="cuMemAlloc"):
        tp.open_device("cuda")
    assert (gpu.retained, gpu.leaked) == (0, [])


@pytest.mark.parametrize("name", ["cuLaunchKernelEx", "cuGraphInstantiateWithFlags"])
def test_a_failed_capture_is_ended(gpu, device, name):
    gpu.failures[name] = ["OUT_OF_MEMORY"]
    with pytest.raises(tp.OutOfMemoryError):
        device.capture([doubling(device)])
    assert_usable(device)


def test_a_spoiled_capture_is_ended(device, monkeypatch):
    kernel = doubling(device)
    with monkeypatch.context() as patch:
        patch.setattr(launches.Launch, "run", lambda _: launches.call("cuMemAlloc", 1))
        with pytest.raises(DriverError, match="cuMemAlloc failed with CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"):
            device.capture([kernel])
    assert_usable(device)


def test_a_fault_loses_the_device_and_closing_gives_it_back(gpu, plug):
    with tp.open_device("cuda") as device:
        kernel = out_of_bounds(device)
        with device.l2_policy(tp.L2Policy(buffer=kernel.out)):
            device.launch(kernel)
            with pytest.raises(tp.DeviceLostError, match="cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
                device.read(kernel.out)
    assert gpu.retained == 0
    restarted = plug()
    whole_life()
    assert restarted.set_aside == 0


def test_opening_the_device_again_does_not_cure_a_fault(gpu):
    with tp.open_device("cuda") as device:
        device.launch(out_of_bounds(device))
        with pytest.raises(tp.DeviceLostError, match="restart the process"):
            device.wait()
    with pytest.raises(tp.DeviceLostError, match=r"CUDA_ERROR_ILLEGAL_ADDRESS.*restart the process"):
        tp.open_device("cuda")
    assert gpu.retained == 0


@pytest.mark.parametrize("status", NEEDS_A_NEW_PROCESS)
def test_each_status_that_needs_a_new_process_loses_the_device(gpu, status):
    with tp.open_device("cuda") as device:
        gpu.failures["cuStreamSynchronize"] = [status]
        with pytest.raises(tp.DeviceLostError, match=f"CUDA_ERROR_{status}.*restart the process"):
            device.wait()


def test_arguments_that_do_not_match_the_signature_never_reach_the_driver(gpu, device, monkeypatch):
    kernel, planner = doubling(device), PLANNERS[tp.kernels.Add]

    def careless(*given):
        return [attrs.evolve(call, arguments=(*call.arguments[:-1], b"1234")) for call in planner(*given)]

    monkeypatch.setitem(PLANNERS, tp.kernels.Add, careless)
    with pytest.raises(tp.PluginError, match=r"elementwise takes arguments of \[.*16\] bytes, not \[.*4\]"):
        device.launch(kernel)
    assert "cuLaunchKernelEx" not in gpu.calls


def test_a_compile_error_carries_the_log():
    with pytest.raises(tp.PluginError, match=r"(?s)nvrtcCompileProgram failed .* bad\.cu, for sm_90.*undefined"):
        compiler.compile_unit(compiler.Unit("bad.cu"), 90, {"bad.cu": b"int a = b;"})
