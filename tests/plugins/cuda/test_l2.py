"""What the driver is told under an L2 policy."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenplane as tp
from tests.plugins.cuda.emulator.kernels import Window
from tests.plugins.cuda.steps import assert_usable, doubling, filled
from tokenplane import L2Policy
from tokenplane_cuda import DriverError

KIB, MIB = 1 << 10, 1 << 20
SHAPE = (256, 256)  # A row is 1 KiB.


def last_window(gpu, device):
    device.wait()
    return gpu.kernels_run[-1].window


@pytest.mark.parametrize("traced", [False, True], ids=["launched", "replayed"])
def test_a_kernel_over_the_buffer_carries_the_window_and_no_other_does(gpu, device, traced):
    covered, other = doubling(device, SHAPE), doubling(device)
    device.launch(covered)
    with device.l2_policy(L2Policy(buffer=covered.x, start=64, stop=192)) as grant:
        for kernel in (other, covered):
            device.replay(device.capture([kernel])) if traced else device.launch(kernel)
        address = device.backend.address(covered.x) + 64 * KIB
        assert last_window(gpu, device) == Window(address, 128 * KIB, pytest.approx(0.8), True, True)
        assert gpu.kernels_run[-2].window is None
        assert grant.set_aside_bytes == gpu.set_aside == 128 * KIB
    device.launch(covered)
    assert last_window(gpu, device) is None


def test_the_two_caps_apply_apart_and_the_ratio_follows_what_was_granted(plug):
    plug(window_bytes=192 * KIB, persisting_bytes=128 * KIB)
    with tp.open_device("cuda") as device:
        buffer = filled(device, 0, SHAPE)
        with device.l2_policy(L2Policy(buffer=buffer, hit_ratio="auto")) as grant:
            assert grant == tp.L2Grant(window_bytes=192 * KIB, set_aside_bytes=128 * KIB, hit_ratio=2 / 3)
        with device.l2_policy(L2Policy(buffer=buffer, hit_ratio="auto", set_aside_bytes=1)) as grant:
            assert (grant.set_aside_bytes, grant.hit_ratio) == (64 * KIB, 1 / 3)  # The driver rounded it up.


def test_the_innermost_policy_over_a_kernels_buffers_wins(gpu, device):
    kernel, unrelated = doubling(device, SHAPE), filled(device, 0)
    with device.l2_policy(L2Policy(buffer=kernel.x)), device.l2_policy(L2Policy(buffer=unrelated)):
        with device.l2_policy(L2Policy(buffer=kernel.out)):
            device.launch(kernel)
            assert last_window(gpu, device).address == device.backend.address(kernel.out)
        device.launch(kernel)
        assert last_window(gpu, device).address == device.backend.address(kernel.x)


def test_leaving_waits_then_demotes_and_restores_the_earlier_set_aside(gpu, device):
    gpu.set_aside, kernel = MIB, doubling(device, SHAPE)
    with device.l2_policy(L2Policy(buffer=kernel.x)):
        device.launch(kernel)
        device.wait()
        assert gpu.persisting_lines
        device.launch(kernel)
    device.wait()
    assert (gpu.persisting_lines, gpu.set_aside) == (False, MIB)


@pytest.mark.parametrize(
    ("figures", "granted"),
    [({"persisting_bytes": 0}, 0), ({"under_mps": True}, 0), ({"under_mps": True, "set_aside": 3 * MIB}, 3 * MIB)],
    ids=["mig", "mps_with_none", "mps"],
)
def test_a_set_aside_that_cannot_be_changed_is_no_error(plug, figures, granted):
    plug(**figures)
    with tp.open_device("cuda") as device, device.l2_policy(L2Policy(buffer=filled(device, 0, SHAPE))) as grant:
        assert (grant.set_aside_bytes, grant.window_bytes) == (granted, 256 * KIB if granted else 0)
        assert_usable(device)


def test_policies_of_two_devices_on_one_context_may_end_in_any_order_and_thread(gpu, device):
    with tp.open_device("cuda") as second, ThreadPoolExecutor(1) as thread:
        outer, inner = (
            each.l2_policy(L2Policy(buffer=filled(each, 0), set_aside_bytes=size))
            for each, size in ((device, MIB), (second, 2 * MIB))
        )
        outer.__enter__()
        inner.__enter__()
        thread.submit(outer.__exit__, None, None, None).result()
        assert gpu.set_aside == 2 * MIB
        inner.__exit__(None, None, None)
        assert gpu.set_aside == 0


def test_a_failure_after_the_limit_was_set_rolls_it_back(gpu, device):
    policy, before = L2Policy(buffer=filled(device, 0)), device.l2_state()
    gpu.failures["cuCtxGetLimit"] = [None, "UNKNOWN"]
    with pytest.raises(DriverError, match="cuCtxGetLimit"), device.l2_policy(policy):
        pass
    assert device.l2_state() == before
