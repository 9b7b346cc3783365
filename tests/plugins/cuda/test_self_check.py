"""A wgmma kernel is used only where it can be, and only once it has agreed with its mma.sync counterpart."""

from contextlib import ExitStack

import pytest

import tokenplane as tp
from tests.plugins.cuda.planting import plant
from tests.plugins.cuda.steps import filled, launched_functions, linear
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig

pytestmark = pytest.mark.usefixtures("few_multiprocessors")
SLOW = pytest.mark.slow


def prefill(rig):
    return linear(rig, 130, 64, 136)


def names(gpu):
    return [launch.name for launch in gpu.kernels_run]


@pytest.fixture
def open_card(plug):
    """Gives a rig and its emulated card."""

    def open_card():
        gpu, claim = plug(), Claim("cuda", {})
        claims.callback(claim.close)
        return Rig(claim, [0]), gpu

    with ExitStack() as claims:
        yield open_card


@pytest.mark.parametrize(
    ("options", "figures"),
    [({"wgmma": False}, {}), ({}, {"capability": 80}), ({}, {"capability": 100}), ({}, {"shared_bytes": 99 << 10})],
)
def test_the_option_and_other_cards_keep_to_mma_sync(open_rig, plug, options, figures):
    rig = open_rig(options, **figures)
    assert launched_functions(rig, prefill(rig)) == ["matmul"]


def test_the_trial_runs_once_before_the_first_launch_and_leaves_no_memory(open_card):
    rig, gpu = open_card()
    first, second = prefill(rig), prefill(rig)
    free = rig.device.memory_info().free
    assert rig.device.supports(first)
    assert names(gpu) == []
    rig.run(first)
    rig.run(second)
    assert names(gpu) == ["matmul", "wgmma_matmul", "wgmma_matmul", "wgmma_matmul"]
    assert rig.device.memory_info().free == free


def test_a_first_use_in_a_trace_is_checked_before_the_capture(open_card):
    rig, gpu = open_card()
    kernel = prefill(rig)
    with rig.device.capture([kernel]) as trace:
        assert names(gpu)[:2] == ["matmul", "wgmma_matmul"]
        gpu.kernels_run.clear()
        rig.device.replay(trace)
        rig.device.read(kernel.out)
    assert names(gpu) == ["wgmma_matmul"]


@pytest.mark.parametrize(
    ("file", "text", "replacement", "words"),
    [
        ("wgmma_matmul.cu", "kInputBytes + 32 * slice", "kInputBytes + 32 * (slice ^ 1)", "differed from it in"),
        pytest.param("wgmma_matmul.cu", "(first_row >= live", "(first_row + 8 >= live", "in 2,624 of", marks=SLOW),
        pytest.param("wgmma.cuh", "wgmma.fence", "wgmma.hedge", "not be checked: nvrtcCompileProgram", marks=SLOW),
    ],
    ids=["wrong", "unwritten", "not_compiled"],
)
def test_a_bad_kernel_gives_way_with_one_warning(
    open_card, monkeypatch, wgmma_warnings, file, text, replacement, words
):
    plant(monkeypatch, file, text, replacement)
    rig, gpu = open_card()
    rig.run(prefill(rig))
    gpu.kernels_run.clear()
    rig.run(prefill(rig))
    assert names(gpu) == ["matmul"]
    (warning,) = wgmma_warnings()
    assert "wgmma_matmul.cu" in warning
    assert words in warning


def test_a_trial_with_no_room_gives_way(open_card, wgmma_warnings):
    rig, gpu = open_card()
    kernel = prefill(rig)
    gpu.failures["cuMemAlloc"] = [None, "OUT_OF_MEMORY"]
    rig.run(kernel)
    assert names(gpu) == ["matmul"]
    (warning,) = wgmma_warnings()
    assert "OUT_OF_MEMORY" in warning


def test_a_kernel_that_hangs_traps_and_gives_way_in_the_next_process(plug, monkeypatch, tmp_path, wgmma_warnings):
    plant(monkeypatch, "wgmma_stages.cuh", "expect(kStageBytes)", "expect(kStageBytes + 16)")

    def multiply():
        gpu = plug()  # As a new process would find it.
        with tp.open_device("cuda", options={"cache_dir": tmp_path}) as device:
            x, out = (filled(device, 1, (130, width), dtype="bfloat16") for width in (64, 136))
            weight = filled(device, 1, (136, 64), dtype="bfloat16", purpose=tp.Purpose.WEIGHT)
            device.launch(tp.kernels.Linear(x=x, weight=weight, out=out))
            assert (device.read(out) == 64).all()
        return names(gpu)

    with pytest.raises(tp.DeviceLostError, match=r"faulted in its self-check.*trapped.*wgmma=False"):
        multiply()
    assert multiply() == ["matmul"]
    (warning,) = wgmma_warnings()
    assert "faulted in an earlier process" in warning
