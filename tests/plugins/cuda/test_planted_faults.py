"""The emulator must catch each fault that is planted in the plugin's own kernels."""

import re

import pytest

import tokenplane as tp
from tests.plugins.cuda.planting import plant
from tests.plugins.cuda.steps import attention, linear
from tests.support.conformance_runs import failures, run_suite
from tokenplane import kernels
from tokenplane_conformance.rules import RuleBroken

pytestmark = pytest.mark.usefixtures("nan_padding")


def after_a_kernel(rig, kernel):
    rig.run(kernels.Add(x=kernel.x, y=kernel.x, out=kernel.x))
    return kernel


STEPS = {
    "add": lambda rig: kernels.Add(x=(x := rig.buffer(rig.normal(2, 40))), y=x, out=rig.output(2, 40)),
    "argmax": lambda rig: kernels.Argmax(x=rig.buffer(rig.normal(1, 5000)), out=rig.output(1, dtype="int32")),
    "matvec": lambda rig: after_a_kernel(rig, linear(rig, 1, 515, 16)),
    "matmul": lambda rig: linear(rig, 32, 700, 32),
    "wgmma": lambda rig: linear(rig, 65, 32, 9000),
    "wgmma_int4": lambda rig: linear(rig, 65, 32, 9000, bits=4),
    "decode": lambda rig: attention(rig, [(200, 1)], group=2),
}
WRONG = "elements are wrong"
TRAPPED = "LAUNCH_FAILED: the kernel trapped"
STILL_READ = "written while a wgmma may still read it"
UNFENCED = "refills shared memory with no fence.proxy.async"

# The step, the card, the file, the text and what replaces it, and words of the error.
FAULTS = {
    "past_the_end": ("add", 90, "elementwise.cu", "at >= size_t", "at > size_t", "ILLEGAL_ADDRESS.*out of bounds"),
    "misaligned": ("add", 90, "elementwise.cu", "x.load<8>(0, at)", "x.load<8>(0, at / 2)", "MISALIGNED_ADDRESS"),
    "no_wait_for_the_kernel_before": ("add", 90, "elementwise.cu", "await_previous_kernel();", "", "griddepcontrol"),
    "unknown_instruction": ("add", 90, "numbers.cuh", "ex2.approx.ftz", "sin.approx", "no instruction sin.approx"),
    "wrong_inline_ptx": ("add", 90, "numbers.cuh", "bf16x2.f32 %0, %1, %2", "bf16x2.f32 %0, %2, %1", WRONG),
    "no_fence_before_the_counter": ("argmax", 90, "cooperation.cuh", "__threadfence();", "", "no fence"),
    "no_barrier": ("matvec", 90, "matvec.cu", "__syncthreads();", "", "before it is written|race"),
    "barrier_that_some_skip": (
        "matvec", 90, "matvec.cu", "__syncthreads();", "if (threadIdx.x < 32) __syncthreads();", "deadlock",
    ),
    "past_shared_memory": ("matvec", 90, "matvec.cu", "of_thread[32 * kMaxWarps]", "of_thread[32]", "shared address"),
    "input_loaded_as_a_weight": (
        "matvec", 90, "thin_product.cuh", "*reinterpret_cast<const Chunk*>(row + column)",
        "{__ldg(row + column)}", "read-only load",
    ),
    "padding_in_a_sum": ("matvec", 90, "thin_product.cuh", "#if RAGGED", "#if 0", WRONG),
    "wrong_fragment": (
        "matvec", 90, "thin_product.cuh", "{upper[0], lower[0], upper[1],", "{upper[0], upper[1], lower[0],", WRONG,
    ),
    "wrong_swizzle": ("matmul", 90, "async_copy.cuh", "row % 8", "row % 4", WRONG),
    "tile_not_aligned": ("matmul", 90, "async_copy.cuh", "& 1023", "& 15", "MISALIGNED_ADDRESS"),
    "no_proxy_fence": ("matmul", 90, "async_copy.cuh", "    fence_before_tma();", "", "no fence.proxy.async"),
    "no_fence_before_a_refill": ("matmul", 90, "tiled_product.cuh", "feed.release();", "", UNFENCED),
    "fence_in_one_reader_only": (
        "matmul", 90, "tiled_product.cuh", "feed.release();", "if (warp_index() == 0) feed.release();", UNFENCED,
    ),
    "too_many_bytes_expected": (
        "matmul", 90, "matmul.cu", "expect(kStageBytes)", "expect(kStageBytes + 16)", TRAPPED,
    ),
    "too_few_bytes_expected": ("matmul", 90, "matmul.cu", "expect(kStageBytes)", "expect(kInputBytes)", "mbarrier"),
    "stale_phase": ("matmul", 90, "matmul.cu", "await(step / kStages)", "await(0)", TRAPPED),
    "no_wait_for_the_copy": ("matmul", 90, "tiled_product.cuh", "feed.await(step);", "", "before the mbarrier"),
    "stage_refilled_early": (
        "matmul", 90, "tiled_product.cuh", "__syncthreads();  // Every", "// Every", "race|mbarrier",
    ),
    "one_group_too_few": (
        "matmul", 80, "tiled_product.cuh", "<kStages - 2>", "<kStages - 1>", "before cp.async.wait_group",
    ),
    "copies_of_other_threads": (
        "decode", 90, "attention_tiles.cuh", "await_copies<1>();\n    __syncthreads();",
        "await_copies<1>();", "race|wait_group|before it is written",
    ),
    "sums_used_too_soon": ("wgmma", 90, "wgmma_matmul.cu", "wgmma_wait<0>", "wgmma_wait<1>", "before wgmma.wait"),
    "stage_released_under_a_wgmma": ("wgmma", 90, "wgmma_matmul.cu", "wgmma_wait<1>", "wgmma_wait<2>", STILL_READ),
    "stage_released_by_one_warp": (
        "wgmma", 90, "wgmma_stages.cuh", "(lane_index() == 0) empty", "(threadIdx.x % 128 < 4) empty", STILL_READ,
    ),
    "no_wgmma_fence": ("wgmma", 90, "wgmma_matmul.cu", "wgmma_fence(sums);", "", "no wgmma.fence"),
    "consumers_out_of_turn": ("wgmma", 90, "wgmma_matmul.cu", "if (turn > 0)", "if (false)", "before|trapped"),
    "too_many_registers": ("wgmma", 90, "wgmma_matmul.cu", "(504 -", "(520 -", TRAPPED),
    "slab_read_before_its_warp_meets": ("wgmma", 90, "wgmma_matmul.cu", "__syncwarp();", "", "race"),
    "decoded_weights_not_fenced": (
        "wgmma_int4", 90, "wgmma_stages.cuh", "fence_before_tma();", "", "no fence.proxy.async after its write",
    ),
    "not_transposed": ("decode", 90, "tensor_core.cuh", '".trans"', '""', WRONG),
}  # fmt: skip


def marks(step):
    """A fault in the wgmma product costs two compilations. test_emulated_wgmma.py has quick ones of each kind."""
    return pytest.mark.slow if step.startswith("wgmma") else ()


@pytest.mark.parametrize("fault", [pytest.param(name, marks=marks(fault[0])) for name, fault in FAULTS.items()])
def test_a_planted_fault_is_caught(open_rig, plug, tmp_path, monkeypatch, fault):
    step, capability, file, text, replacement, words = FAULTS[fault]
    plant(monkeypatch, file, text, replacement)
    rig = open_rig({"cache_dir": tmp_path}, capability=capability)
    with pytest.raises((tp.TokenplaneError, RuleBroken)) as error:
        rig.run(STEPS[step](rig))
    assert re.search(words, str(error.value))


@pytest.mark.parametrize(("step", "capability"), sorted({fault[:2] for fault in FAULTS.values()}))
def test_the_same_steps_pass_with_no_fault(open_rig, step, capability):
    rig = open_rig(capability=capability)
    rig.run(STEPS[step](rig))


def test_a_wait_with_no_bound_is_told_from_one_that_traps(open_rig, plug, tmp_path, monkeypatch):
    plant(monkeypatch, "matmul.cu", "expect(kStageBytes)", "expect(kStageBytes + 16)")
    plant(monkeypatch, "async_copy.cuh", "if (is_last_try) __trap();", "")
    rig = open_rig({"cache_dir": tmp_path})
    with pytest.raises(tp.DeviceLostError, match="spin for ever"):
        rig.run(STEPS["matmul"](rig))


def test_the_envelope_catches_an_offset_of_32_bits(gpu, tmp_path, monkeypatch):
    plant(monkeypatch, "numbers.cuh", "const size_t at = row", "const u32 at = row")
    report = run_suite(
        "cuda", "envelope/test_kernels.py::test_across_each_edge[Embedding-offset]", cache_dir=str(tmp_path)
    )
    (message,) = failures(report).values()
    assert re.search("offset of Embedding is .* wrong at 4,294,967,296", message)


def test_the_fence_may_also_come_after_the_barrier_in_the_thread_that_copies(open_rig, plug, tmp_path, monkeypatch):
    plant(monkeypatch, "tiled_product.cuh", "feed.release();", "")
    plant(monkeypatch, "matmul.cu", "barrier(step).expect(", "fence_before_tma(); barrier(step).expect(")
    rig = open_rig({"cache_dir": tmp_path})
    rig.run(STEPS["matmul"](rig))
