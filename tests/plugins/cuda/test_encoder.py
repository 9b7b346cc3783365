"""PackedAttention and LayerNorm, in what the conformance suite does not reach, against its float64 oracle."""

import attrs
import numpy as np
import pytest

from tests.plugins.cuda.attention_steps import launch_of
from tokenplane import kernels
from tokenplane_conformance.harness.packing import packed_attention, repack

pytestmark = pytest.mark.usefixtures("nan_padding")
slow = pytest.mark.slow
VARIANTS = {26: 32, 32: 32, 40: 64, 64: 64, 72: 80, 80: 80, 96: 128, 128: 128, 251: 256, 256: 256, 300: 576, 576: 576}
"""For each head size, the size that it is padded to."""


@pytest.mark.usefixtures("least_shared_memory")
@pytest.mark.parametrize(
    ("capability", "dtype", "head_size"),
    [
        (90, "bfloat16", 26),
        *(pytest.param(90, "bfloat16", size, marks=slow) for size in VARIANTS if size != 26),
        *(pytest.param(80, "float16", size, marks=slow) for size in VARIANTS),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_each_variant_over_several_tiles(open_rig, capability, dtype, head_size, causal):
    rig = open_rig({"dtype": dtype}, capability=capability)
    kernel = packed_attention(rig, [3, 0, 131, 17], padding=2, group=3, head_size=head_size, causal=causal)
    assert ("HEAD", VARIANTS[head_size]) in launch_of(rig, kernel).unit.macros
    rig.run(kernel)


def test_the_grid_has_a_block_for_every_tile_of_the_worst_packings(open_rig):
    """Each sequence has one query more than its whole tiles hold, or only one."""
    rig = open_rig()
    kernel = packed_attention(rig, [65] * 4, kv_heads=1, head_size=32)
    assert launch_of(rig, kernel).grid == (8, 1)
    for lengths in ([65] * 4, [1, 1, 1, 257], [257, 1, 1, 1], [0, 0, 0, 260]):
        repack(rig, kernel, lengths)
        rig.run(kernel)


@pytest.mark.parametrize("starts", [[0], [9, 2, 70, 0], [70, 70, 0, 70]])
def test_starts_that_hold_no_sequence_or_fall_stay_within_the_buffers(open_rig, starts):
    rig = open_rig()
    kernel = packed_attention(rig, [70], kv_heads=1, head_size=32)
    rig.device.launch(attrs.evolve(kernel, starts=rig.indices(starts, range(71))))
    rig.verify_unchanged("a kernel changes nothing but its outputs", kernel.writes)


def test_attention_declines_other_dtypes_and_wider_heads(open_rig):
    rig = open_rig()
    kernel = packed_attention(rig, [2], kv_heads=1)
    assert rig.device.supports(kernel)
    for name in ("queries", "keys", "values"):
        other = rig.buffer(np.zeros(kernel.keys.shape), dtype="float32")
        assert not rig.device.supports(attrs.evolve(kernel, **{name: other}))
    assert not rig.device.supports(packed_attention(rig, [2], kv_heads=1, head_size=584))


@pytest.mark.parametrize("width", [13, 1031, 8 * 1025])
def test_a_norm_in_place_with_mixed_dtypes(open_rig, width):
    """The last two widths give a thread more columns than it keeps in registers."""
    rig = open_rig()
    x = rig.buffer(rig.normal(2, width) + 50, dtype="float32")
    weight, bias = rig.buffer(rig.normal(width), dtype="float16"), rig.constant(rig.normal(width))
    rig.run(kernels.LayerNorm(x=x, weight=weight, bias=bias, eps=1e-12, out=x))
