"""The kernels that read the general formats, against float64."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.general_formats import any_weight, every_format, in_float64
from tests.plugins.cuda.steps import plan, shrink_workspace
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.experts import mixture, random_matrices, random_routing
from tokenplane_conformance.harness.formats import REAL_FORMATS, describe
from tokenplane_cuda import session
from tokenplane_cuda.layouts import is_general
from tokenplane_cuda.planning import workspace_wanted
from tokenplane_cuda.planning.site import PART_BYTES

pytestmark = pytest.mark.usefixtures("nan_padding")
slow = pytest.mark.slow

GENERAL = [name for name, format in REAL_FORMATS.items() if is_general(format)]
QUICK = ("Q4_K", "int3_zeros", "MXFP4", "fp8_block", "int4_desc_act")  # The conformance suite compiles these anyway.
Q4_0, Q4_K, Q6_K, MXFP4, DESC_ACT = (REAL_FORMATS[name] for name in ("Q4_0", "Q4_K", "Q6_K", "MXFP4", "int4_desc_act"))
RAGGED = REAL_FORMATS["int3_zeros"]  # In groups of 48, so a row may end in half a piece.
ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}
THIN, TILED = 16, 48  # Rows
BIASES = ("gate", "up", "down")


def multiplied_by_one(rig, weight, rows):
    """The weights as a product of so many rows uses them. Each input row is 1 in one column, and 0 in the others."""
    (outputs, columns), device = weight.shape, rig.device
    x, out = rig.buffer(np.zeros((rows, columns))), rig.output(rows, outputs, dtype="float32")
    kernel, found = kernels.Linear(x=x, weight=rig.weight(weight), out=out), []
    for first in range(0, columns, rows):
        device.write(x, np.eye(rows, columns, first))
        device.launch(kernel)
        found.append(device.read(out))
    return np.concatenate(found)[:columns].T


def looked_up(rig, weight):
    count = len(weight)
    table, ids = rig.buffer(weight, Purpose.EMBEDDING), rig.indices(np.arange(count), range(count))
    out = rig.output(*weight.shape, dtype="float32")
    rig.device.launch(kernels.Embedding(table=table, ids=ids, out=out))
    return rig.device.read(out)


def assert_rounded_once(found, weight, dtype):
    """Each is within half a unit of `dtype`'s last place, and two roundings of float32. So a zero must be exact."""
    expected, magnitudes = in_float64(weight)
    allowed = ROUNDOFF[dtype] * np.abs(expected) + 2.0**-23 * magnitudes
    if dtype == "float16":  # What it loses near zero, once a row is scaled to its range.
        allowed += 2.0**-36 * magnitudes.max(axis=1, keepdims=True)
    assert (np.abs(found - expected) <= allowed).all(), describe(weight.format)


@pytest.mark.parametrize("rows", [THIN, TILED])
@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in GENERAL])
def test_a_product_rounds_each_weight_once(open_rig, name, rows):
    rig, format = open_rig(), REAL_FORMATS[name]
    weight = any_weight(rig.rng, format, 11, format.block_size * (2 if format.block_size > 128 else 3))
    assert_rounded_once(multiplied_by_one(rig, weight, rows), weight, "bfloat16")


@slow
@pytest.mark.parametrize("group_size", [16, 32])
def test_every_decoder_gives_each_weight_in_float32(open_rig, group_size):
    """The products share this code. With whole pieces in a group, one scale dtype stands for all."""
    rig = open_rig()
    for format in every_format(group_size):
        if group_size == 16 or format.scale_dtype == "bfloat16":
            weight = any_weight(rig.rng, format, 40, 3 * format.block_size)
            assert_rounded_once(looked_up(rig, weight), weight, "float32")


@pytest.mark.parametrize(
    ("dtype", "name", "rows"),
    [
        ("bfloat16", "MXFP4", THIN),
        ("bfloat16", "fp8_block", TILED),
        ("float16", "MXFP4", THIN),
        ("float16", "fp8_block", TILED),
        *(
            pytest.param("float16", name, rows, marks=slow)
            for name in ("Q4_K", "Q2_K", "int8_channel", "int3_zeros", "fp8_channel")
            for rows in (THIN, TILED)
        ),
    ],
)
def test_scales_far_outside_the_range_of_float16_keep_their_weights(open_rig, dtype, name, rows):
    rig, format = open_rig({"dtype": dtype}), REAL_FORMATS[name]
    exponents = np.linspace(*((-22, 15) if format.scale_dtype == "float16" else (-110, 115)), 13).round()
    weight = any_weight(rig.rng, format, len(exponents), format.block_size, rig.rng.permutation(exponents))
    assert_rounded_once(multiplied_by_one(rig, weight, rows), weight, dtype)


@pytest.mark.parametrize(
    ("capability", "dtype", "format"),
    [
        pytest.param(90, "bfloat16", RAGGED, id="ragged"),
        pytest.param(80, "float16", RAGGED, id="ampere", marks=slow),
        pytest.param(90, "float16", Q6_K, id="supergroups", marks=slow),
    ],
)
@pytest.mark.parametrize(
    ("tile", "rows", "outputs"), [(16, 13, 21), (32, 20, 45), pytest.param(64, 50, 100, marks=slow), (128, 200, 141)]
)
@pytest.mark.usefixtures("few_multiprocessors")
def test_each_tile_round_its_pipeline(open_rig, capability, dtype, format, tile, rows, outputs):
    rig = open_rig({"dtype": dtype}, capability=capability)
    inputs = format.block_size * ({16: 6400, 32: 1100}.get(tile, 500) // format.block_size | 1)
    kernel = kernels.Linear(
        x=rig.buffer(rig.normal(rows, inputs)),
        weight=random_matrices(rig, outputs, inputs, format),
        bias=rig.constant(rig.normal(outputs)),
        out=rig.output(rows, outputs),
        live=rig.live(rows - 3, rows),
    )
    assert dict(plan(rig, kernel)[0].unit.macros).get("TILE", 16) == tile
    rig.run(kernel)


@pytest.mark.parametrize("rows", [2, 20])
def test_projections_share_a_launch_if_they_share_a_decoder(open_rig, rows):
    rig = open_rig()
    x, longer_groups = rig.buffer(rig.normal(rows, 768)), attrs.evolve(Q4_K, group_size=96, supergroup_size=192)
    parts = [
        kernels.Linear(x=x, weight=random_matrices(rig, 19, 768, format), out=rig.output(rows, 19))
        for format in (Q4_K, DESC_ACT, Q6_K, longer_groups, DESC_ACT, None)
    ]
    kernel = kernels.MultiLinear(linears=tuple(parts))
    assert len(plan(rig, kernel)) == 2 * 2 + 3
    rig.run(kernel)


@pytest.mark.parametrize(("count", "pass_rows"), [(40, 14), (50, 17)], ids=["thin", "both"])
def test_reordered_rows_that_do_not_fit_the_workspace_take_several_passes(open_rig, monkeypatch, count, pass_rows):
    monkeypatch.setattr(session, "LARGE_PART_BYTES", 1 << 50)  # No card has room for it.
    rig = open_rig()
    x, weight = rig.buffer(rig.normal(count, 96)), random_matrices(rig, 19, 96, DESC_ACT)
    kernel = kernels.Linear(x=x, weight=weight, out=rig.output(count, 19), live=rig.live(0, count))
    shrink_workspace(rig, workspace_wanted(kernel) - 2 * 96 * (count - pass_rows))
    assert [call.function for call in plan(rig, kernel)].count("reorder_columns") == 3
    for live in (count, 22, 5):  # The last two end in the second pass, and in the first.
        rig.write(x, rig.normal(*x.shape))
        rig.write(kernel.live, [live])
        rig.run(kernel)


def empty_reordered_linear(rig, inputs):
    x = rig.allocate(tp.BufferSpec(shape=(1, inputs), dtype="bfloat16"))
    weight = rig.allocate(tp.BufferSpec(shape=(8, inputs), purpose=Purpose.WEIGHT, quantization=DESC_ACT))
    return kernels.Linear(x=x, weight=weight, out=rig.output(1, 8))


def test_a_reordered_row_that_is_longer_than_the_workspace_is_declined(open_rig):
    rig = open_rig()
    assert rig.device.supports(empty_reordered_linear(rig, PART_BYTES // 2 - 64))
    assert not rig.device.supports(empty_reordered_linear(rig, PART_BYTES // 2))


def test_an_order_that_was_never_written_causes_no_fault(open_rig):
    rig = open_rig()
    kernel = empty_reordered_linear(rig, 64)
    rig.device.launch(kernel)
    assert rig.device.read(kernel.out).shape == (1, 8)


EACH_EXPERT = attrs.evolve(DESC_ACT, column_orders=3)
MIXTURES = {
    # The formats of the gate, of `up` and of `down`, and the launches.
    "alike": (MXFP4, MXFP4, RAGGED, 4),
    "gate_differs": (RAGGED, MXFP4, Q4_0, 5),
    "dense_up": (Q4_0, None, MXFP4, 5),
    "an_order_for_each": (EACH_EXPERT, EACH_EXPERT, EACH_EXPERT, 8),
    "one_order": (DESC_ACT, MXFP4, None, 6),
}


def mixed_experts(rig, name, rows, **fields):
    """Three of four experts are held. An expert's 96 or 288 rows are no multiple of the larger tiles."""
    gate, up, down, _ = MIXTURES[name]
    routing = random_routing(rig, rows, 4, top_k=2)
    kernel = mixture(rig, routing, 288, 96, held=range(1, 4), storage=up, down_storage=down, biases=BIASES, **fields)
    return attrs.evolve(kernel, gate=random_matrices(rig, *kernel.up.shape, gate))


@pytest.mark.parametrize(
    ("name", "tile", "rows"),
    [
        pytest.param(name, tile, rows, marks=() if tile <= 32 and name in ("alike", "an_order_for_each") else slow)
        for name in MIXTURES
        for tile, rows in ((16, 5), (32, 40), (64, 100), (128, 270))
    ],
)
@pytest.mark.usefixtures("few_multiprocessors")
def test_each_matrix_of_experts_has_a_format_of_its_own(open_rig, name, tile, rows):
    rig = open_rig()
    clamp = kernels.ClampedGate(limit=1.5, alpha=1.702) if tile in (32, 128) else None
    kernel = mixed_experts(rig, name, rows, clamp=clamp, live=rig.live(rows - 2, rows))
    calls = plan(rig, kernel)
    assert len(calls) == MIXTURES[name][-1]
    assert {dict(call.unit.macros).get("TILE", 16) for call in calls if "grouped" in call.function} == {tile}
    rig.run(kernel)


@pytest.mark.parametrize("rows", [3, 40])
def test_experts_in_float16_on_ampere(open_rig, rows):
    rig = open_rig({"dtype": "float16"}, capability=80, shared_bytes=99 << 10)
    rig.run(mixed_experts(rig, "alike", rows))
    rig.run(mixed_experts(rig, "one_order", rows))


def test_reordered_experts_in_several_passes(open_rig, monkeypatch):
    monkeypatch.setattr(session, "LARGE_PART_BYTES", 1 << 50)
    rig = open_rig()
    kernel = mixed_experts(rig, "an_order_for_each", 11, live=rig.live(6, 11))
    shrink_workspace(rig, workspace_wanted(kernel) // 2)
    assert [call.function for call in plan(rig, kernel)].count("route") == 3
    rig.run(kernel)
