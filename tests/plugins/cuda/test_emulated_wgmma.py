"""The emulator's wgmma, against the layouts that NVIDIA publishes. The kernels here are PTX, and use no plugin code.

A layout is written as in CuTe: for each of a matrix's two axes, the sizes of its digits from the fastest, and their
strides in elements.
"""

import struct

import ml_dtypes
import numpy as np
import pytest

from tests.plugins.cuda.emulator import library, ptx
from tests.plugins.cuda.emulator.gpu import Refusal

pytestmark = pytest.mark.usefixtures("gpu")

DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}
IMAGE_BYTES = 32 << 10
SWIZZLE_CODES = {0: 0, 1: 3, 2: 2, 3: 1}
"""For the B of Swizzle<B, 4, 3>, the top two bits of a descriptor."""

# From CUTLASS's mma_traits_sm90_gmma.hpp. They map a thread and its value to row + 64 * column.
THREADS = ((4, 8, 4), (128, 1, 16))
FRAGMENTS_OF_A = (THREADS, ((2, 2, 2), (64, 8, 512)))


def accumulators(columns):
    return THREADS, ((2, 2, columns // 8), (64, 8, 512))


def canonical(major, swizzle, size, leading, stride):
    """The PTX manual's table, for 16-bit elements. The offsets are in elements."""
    t, width = 8, 2**swizzle
    if major == "k":
        return ((8, size // 8), (width * t, stride)), ((t, 2), (1, t if swizzle else leading))
    outer, inner = (leading, stride) if swizzle else (stride, leading)
    return ((t, width, size // (width * t)), (1, t, outer)), ((8, 2), (width * t, inner))


def offsets(layout):
    axes = [np.dot(strides, np.unravel_index(np.arange(np.prod(sizes)), sizes, order="F")) for sizes, strides in layout]
    return axes[0][:, None] + axes[1]


def gather(image, layout, swizzle, start=0):
    addresses = start + 2 * offsets(layout)
    return image[(addresses ^ (addresses >> 7) % 2**swizzle << 4) // 2].astype(np.float64)


def descriptor(swizzle, leading_field, stride_field, start=0):
    return start >> 4 | leading_field << 16 | stride_field << 32 | SWIZZLE_CODES[swizzle] << 62


def module(columns, dtype, a, transposes, *, adds=1, signs="1, 1"):
    """A warpgroup copies an image into shared memory, starts its sums at 1, multiplies once, and stores the sums."""
    sums = [f"%f{i}" for i in range(columns // 2)]
    lines = "\n".join
    return f"""
.target sm_90a
.shared .align 1024 .b8 image[{IMAGE_BYTES}];
.visible .entry product(.param .u64 p0, .param .u64 p1, .param .u64 p2, .param .u64 p3, .param .u64 p4)
.maxntid 128, 1, 1
{{
ld.param.u64 %rd0, [p0]; ld.param.u64 %rd1, [p1]; ld.param.u64 %rd2, [p2];
ld.param.u64 %rd3, [p3]; ld.param.u64 %rd4, [p4];
mov.u64 %rd5, image; shr.u64 %rd6, %rd5, 4; add.s64 %rd3, %rd3, %rd6; add.s64 %rd4, %rd4, %rd6;
mad.wide.u32 %rd0, %tid.x, 16, %rd0; mad.wide.u32 %rd1, %tid.x, 16, %rd1; mad.wide.u32 %rd5, %tid.x, 16, %rd5;
mad.wide.u32 %rd2, %tid.x, {4 * len(sums)}, %rd2;
{lines(f"cp.async.cg.shared.global [%rd5+{at}], [%rd0+{at}], 16, 16;" for at in range(0, IMAGE_BYTES, 2048))}
cp.async.commit_group; cp.async.wait_group 0;
fence.proxy.async; bar.sync 0;
ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%rd1];
{lines(f"mov.f32 {name}, 0f3F800000;" for name in sums)}
setp.ne.b32 %p0, {adds}, 0;
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype}
    {{{", ".join(sums)}}}, {a}, %rd4, %p0, {signs}, {transposes};
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0;
{lines(f"st.global.f32 [%rd2+{4 * i}], {name};" for i, name in enumerate(sums))}
ret;
}}
"""


def run(text, columns, image, b, *, a=0, a_in_registers=None):
    """The 64 x `columns` sums."""
    fragments = np.zeros((128, 8), image.dtype)
    if a_in_registers is not None:
        fragments[:] = a_in_registers.ravel(order="F")[offsets(FRAGMENTS_OF_A)]
    of_threads = np.zeros((128, columns // 2), np.float32)
    spans = [(array.ctypes.data, array.nbytes) for array in (image, fragments, of_threads)]
    for span in spans:
        library.load().machine_map(*span)
    try:
        arguments = struct.pack("5Q", *(address for address, _ in spans), a, b)
        ptx.kernels_of(text)["product"].run((1, 1, 1), 128, 0, arguments, overlaps=False)
    finally:
        for span in spans:
            library.load().machine_unmap(*span)
    sums = np.zeros(64 * columns)
    sums[offsets(accumulators(columns))] = of_threads
    return sums.reshape((64, columns), order="F")


def integers(*shape, dtype="bf16"):
    """Small enough that every sum is exact."""
    return np.random.default_rng(shape).integers(-64, 64, shape).astype(DTYPES[dtype])


FROM_REGISTERS = "{%r0, %r1, %r2, %r3}"


# The manual's worked examples: the swizzle, the exact layout, and the two encoded offsets. The K-major ones are for
# tf32 there, so each count of elements along a row is doubled here, and they are cut to one instruction's depth.
@pytest.mark.parametrize(
    ("major", "swizzle", "layout", "leading_field", "stride_field"),
    [
        ("k", 0, (((8, 2), (8, 64)), ((8, 2), (1, 128))), 16, 8),
        ("k", 1, (((8, 2), (16, 128)), ((8, 2), (1, 8))), 1, 16),
        ("mn", 0, (((8, 1, 2), (1, 8, 64)), ((8, 2), (8, 128))), 16, 8),
        ("mn", 1, (((8, 2, 2), (1, 8, 128)), ((8, 2), (16, 256))), 16, 32),
        ("mn", 2, (((8, 4, 2), (1, 8, 256)), ((8, 2), (32, 512))), 32, 64),
    ],
)
def test_b_lies_as_in_the_manuals_examples(major, swizzle, layout, leading_field, stride_field):
    image, a = integers(IMAGE_BYTES // 2), integers(64, 16)
    b = gather(image, layout, swizzle)
    text = module(len(b), "bf16", FROM_REGISTERS, int(major == "mn"), adds=0)
    sums = run(text, len(b), image, descriptor(swizzle, leading_field, stride_field), a_in_registers=a)
    assert (sums == a.astype(np.float64) @ b.T).all()


@pytest.mark.parametrize("swizzle", range(4))
@pytest.mark.parametrize(("a_major", "b_major", "dtype"), [("k", "mn", "bf16"), ("mn", "k", "f16")])
def test_both_operands_lie_as_in_the_table_of_canonical_layouts(swizzle, a_major, b_major, dtype):
    image, leading, stride = integers(IMAGE_BYTES // 2, dtype=dtype), 1536, 512
    a = gather(image, canonical(a_major, swizzle, 64, leading, stride), swizzle, start=2048)
    b = gather(image, canonical(b_major, swizzle, 64, leading, stride), swizzle, start=1024)
    text = module(64, dtype, "%rd3", f"{int(a_major == 'mn')}, {int(b_major == 'mn')}")
    fields = swizzle, leading // 8, stride // 8
    assert (run(text, 64, image, descriptor(*fields, 1024), a=descriptor(*fields, 2048)) == 1 + a @ b.T).all()


@pytest.mark.parametrize(("columns", "start"), [(8, 0), (24, 32), (136, 64), (256, 96)])
def test_any_width_takes_any_slice_of_a_swizzled_row(columns, start):
    image, a = integers(IMAGE_BYTES // 2), integers(64, 16)
    b = gather(image, canonical("k", 3, columns, 0, 512), 3, start)
    text = module(columns, "bf16", FROM_REGISTERS, 0, signs="-1, 1")
    sums = run(text, columns, image, descriptor(3, 1, 64, start), a_in_registers=a)
    assert (sums == 1 - a.astype(np.float64) @ b.T).all()


def test_a_register_declared_in_braces_leaves_the_kernels_own_alone():
    inner = "{ .reg .pred %p0; setp.ne.b32 %p0, 0, 0; } wgmma.fence"
    text = module(8, "bf16", FROM_REGISTERS, 0).replace("wgmma.fence", inner)
    assert (run(text, 8, integers(IMAGE_BYTES // 2), descriptor(3, 1, 64)) == 1).all()


FENCE, COMMIT, WAIT = (f"wgmma.{name}.sync.aligned" for name in ("fence", "commit_group", "wait_group"))
MISUSES = {
    "another_target": ("sm_90a", "sm_90", "needs the target sm_90a"),
    "no_wait": (f"{WAIT} 0;", "", "used before wgmma.wait_group"),
    "no_commit": (f"{COMMIT};", "", "used before wgmma.wait_group"),
    "one_group_too_few": (f"{WAIT} 0", f"{WAIT} 1", "used before wgmma.wait_group"),
    "use_through_a_copy": (COMMIT, f"mov.b32 %r9, %f1; neg.s32 %r8, %r9; {COMMIT}", "used before wgmma.wait_group"),
    "a_overwritten": (COMMIT, f"mov.b32 %r2, 0; {COMMIT}", "overwritten before wgmma.wait_group"),
    "no_fence": (f"{FENCE};", "", "no wgmma.fence"),
    "sums_changed_after_the_fence": (FENCE, f"{FENCE}; neg.f32 %f0, %f0", "no wgmma.fence"),
    "a_changed_after_the_fence": (FENCE, f"{FENCE}; not.b32 %r1, %r1", "no wgmma.fence"),
    "no_proxy_fence": ("fence.proxy.async;", "", "no fence.proxy.async after its write"),
    "no_barrier": ("bar.sync 0;", "", "race"),
    "operand_overwritten": (COMMIT, f"bar.sync 0; st.shared.u32 [%rd5], 0; {COMMIT}", "wgmma may still read"),
    "only_one_warp_known_to_be_done": (f"{WAIT} 0", f"{WAIT} 0; st.shared.u32 [%rd5], 0", "wgmma may still read"),
    "three_warps": (FENCE, f"setp.lt.u32 %p1, %tid.x, 96; @%p1 {FENCE}", "different wgmma instructions"),
    "descriptors_differ": (FENCE, f"add.s64 %rd4, %rd4, %tid.x; {FENCE}", "different descriptors"),
    "inside_the_pattern": (FENCE, f"add.s64 %rd4, %rd4, 8; {FENCE}", "misaligned"),
    "registers_from_nowhere": (FENCE, f"setmaxnreg.inc.sync.aligned.u32 256; {FENCE}", "deadlock"),
    "barrier_for_too_many": ("bar.sync 0;", "bar.sync 1, 160;", "deadlock"),
    "arrival_that_does_not_wait": ("bar.sync 0;", "bar.arrive 1, 128;", "race"),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_misuse_is_caught(misuse):
    old, new, words = MISUSES[misuse]
    text = module(8, "bf16", FROM_REGISTERS, 0)
    assert old in text
    with pytest.raises(Refusal, match=words):
        run(text.replace(old, new), 8, integers(IMAGE_BYTES // 2), descriptor(3, 1, 64))
