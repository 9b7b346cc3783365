"""Attention with no cache, over sequences that lie end to end."""

import numpy as np
import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.invariance import expect_same_bits, run_natively
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.packing import packed_attention, repack
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.encoder
both_masks = pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])

PACKINGS = {
    "one_row": [1],
    "single_rows": [1] * 7,
    "whole_tiles": [64, 32, 128],
    "across_tiles": [63, 2, 65, 17],
    "empty_ones": [0, 5, 0, 0, 33, 0],
    "many": [3, 1, 7, 0, 12, 2] * 7,
    "long": [9, 300],
}


@pytest.mark.essential
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_size", "causal"), [(12, 1, 32, False), (3, 1, 64, False), (2, 2, 128, True)]
)
def test_the_heads_of_real_models(rig, kv_heads, group, head_size, causal):
    heads = {"kv_heads": kv_heads, "group": group, "head_size": head_size}
    rig.run(packed_attention(rig, [9, 70, 31, 0], padding=18, causal=causal, **heads))


@both_masks
@pytest.mark.parametrize("packing", PACKINGS)
def test_packings(rig, packing, causal):
    rig.run(packed_attention(rig, PACKINGS[packing], causal=causal))


@both_masks
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_size"),
    [(1, 1, 1), (3, 1, 7), (3, 2, 20), (1, 7, 64), (3, 1, 72), (2, 3, 80), (1, 2, 256)],
)
def test_head_shapes(rig, kv_heads, group, head_size, causal):
    heads = {"kv_heads": kv_heads, "group": group, "head_size": head_size}
    rig.run(packed_attention(rig, [5, 67], padding=1, causal=causal, **heads))


@both_masks
@pytest.mark.parametrize("lengths", [[3, 0, 1, 11, 17], [30, 2, 66, 29]], ids=["short", "across_tiles"])
def test_a_row_sees_exactly_its_rows_at_any_precision(rig, lengths, causal):
    """All scores are equal, and each row's value is a column of its own."""
    kernel = packed_attention(rig, lengths, padding=1, kv_heads=1, group=2, head_size=128, causal=causal)
    rig.write(kernel.queries, np.zeros(kernel.queries.shape))
    rig.write(kernel.values, np.eye(*kernel.values.shape))
    rig.run(kernel)


@pytest.mark.parametrize("scale", [0.01, 0.3])
def test_the_scale_is_the_kernels_own(rig, scale):
    rig.run(packed_attention(rig, [20, 3], scale=scale))


@both_masks
@pytest.mark.parametrize("scores", ["sharp", "all_high", "all_low", "rising", "falling"])
def test_scores_that_overflow_a_plain_exponential(rig, scores, causal):
    kernel = packed_attention(rig, [7, 140], kv_heads=1, scale=1.0, causal=causal)
    queries, keys = rig.normal(*kernel.out.shape, scale=40 if scores == "sharp" else 0.1), rig.normal(*kernel.out.shape)
    rising = 2 * np.arange(len(keys))
    queries[:, 0] = 1
    keys[:, 0] += {"sharp": 0, "all_high": 200, "all_low": -20_000, "rising": rising, "falling": -rising}[scores]
    rig.write(kernel.queries, queries)
    rig.write(kernel.keys, keys)
    rig.run(kernel)


@both_masks
@pytest.mark.parametrize(("lengths", "padding"), [([0, 0], 5), ([1], 63), ([13, 40], 1), ([31, 0], 200)])
def test_live_rows_are_right_beside_padding_that_holds_nan(rig, lengths, padding, causal):
    rig.run(packed_attention(rig, lengths, padding=padding, causal=causal))


@both_masks
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_sequence_that_is_not_finite_spoils_no_other(rig, poison, causal):
    kernel = packed_attention(rig, [5, 9, 21], causal=causal)
    for buffer in (kernel.queries, kernel.keys, kernel.values):
        data = rig.normal(*buffer.shape)
        data[5:14] = poison
        rig.write(buffer, data)
    rig.run(kernel)


@pytest.mark.essential
@both_masks
def test_one_trace_serves_every_packing(rig, causal):
    kernel = packed_attention(rig, [0] * 6, padding=128, causal=causal)
    (trace,) = capture(rig, [kernel])
    for lengths in ([128], [1, 2, 3, 4, 5, 6], [], [0, 65, 0, 63], [30, 9], [1, 1, 1, 1, 1, 123]):
        repack(rig, kernel, lengths)
        rig.replay(trace, [kernel])


def test_rotary_tables_that_change_with_each_step(rig):
    """A vision tower gives each row angles of its own, so its tables are activations."""
    attention = packed_attention(rig, [24, 16], head_size=72)
    needs(rig.device.supports(attention), "the attention that these rotations feed falls back")
    rows = attention.out.shape[0]
    cos, sin = (rig.buffer(np.zeros((rows, 36)), name=name) for name in ("cos", "sin"))
    positions = rig.indices(np.arange(rows), range(-1, rows), "positions")
    rotations = [
        kernels.Rope(x=x, out=x, positions=positions, cos=cos, sin=sin, head_size=72)
        for x in (attention.queries, attention.keys)
    ]
    (trace,) = capture(rig, step := [*rotations, attention])
    for _ in range(2):
        angles = rig.normal(*cos.shape, scale=3)
        rig.write(cos, np.cos(angles))
        rig.write(sin, np.sin(angles))
        repack(rig, attention, [24, 16])
        rig.replay(trace, step)


@both_masks
@pytest.mark.parametrize(("group", "head_size"), [(1, 32), (2, 72)])
def test_a_sequence_has_the_same_bits_wherever_it_is_packed(rig, group, head_size, causal):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    length, settings = 83, {"group": group, "head_size": head_size, "causal": causal}
    needs(rig.rows(256) == 256, "it declares too small a step")
    alone = packed_attention(rig, [length], **settings)
    expected = run_natively(rig, alone)
    for before, after, padding in (([], [], 45), ([1], [], 0), ([0, 37], [100], 3), ([64], [1, 2], 0)):
        kernel = packed_attention(rig, [*before, length, *after], padding=padding, **settings)
        first = sum(before)
        for name in ("queries", "keys", "values"):
            rig.write(getattr(kernel, name), rig.contents(getattr(alone, name)), start=first)
        found = run_natively(rig, kernel)[first : first + length]
        expect_same_bits(expected, found, f"the sequence, between {before} and {after},")
