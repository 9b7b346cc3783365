"""The paths of Experts and HeadLinear that the conformance suite's shapes do not reach, against its float64 oracle."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import experts, plan, shrink_workspace
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.experts import clear_logits, mixture, random_matrices, random_routing
from tokenplane_cuda import session
from tokenplane_cuda.planning import workspace_wanted
from tokenplane_cuda.planning.experts import MOST_EXPERTS
from tokenplane_cuda.planning.site import PART_BYTES

pytestmark = pytest.mark.usefixtures("nan_padding")
BIASES = ("gate", "up", "down")
CLAMP = kernels.ClampedGate(limit=1.5, alpha=1.702)
LAUNCHES = 4  # Of one pass.


def tile_of(call):
    return dict(call.unit.macros).get("TILE", 16)


@pytest.mark.parametrize("bits", [16, pytest.param(8, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "no_gate"])
@pytest.mark.parametrize(("tile", "rows"), [(16, 16), (32, 40), (64, 90), (128, 210)])
@pytest.mark.usefixtures("few_multiprocessors")
def test_each_tile_round_its_pipeline(open_rig, tile, rows, gated, bits):
    rig = open_rig()
    width, inner = (587, 139) if bits == 16 else (608, 160)  # Deeper than any pipeline, and wider than any tile.
    form = {"clamp": CLAMP, "biases": BIASES} if gated else {"gated": False, "function": "relu2"}
    kernel = experts(rig, rows, 3, 2, width, inner, bits, live=rig.live(rows - 3, rows), **form)
    assert [tile_of(call) for call in plan(rig, kernel)[1:3]] == [tile, tile]
    rig.run(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("rows", [3, 40])
def test_float16_on_ampere(open_rig, bits, rows):
    rig = open_rig({"dtype": "float16"}, capability=80, shared_bytes=99 << 10)
    rig.run(experts(rig, rows, 3, 2, 96, 64, bits, biases=BIASES))


def test_few_rows_for_each_expert_take_the_thin_product_however_unevenly_they_choose(open_rig):
    rig = open_rig()
    kernel = experts(rig, 50, 32, 2, 32, 16)
    assert plan(rig, kernel)[1].function == "grouped_matvec"
    rig.run(kernel)
    # Each chosen expert has one row in its last tile, which needs the most tiles that there can be.
    logits = np.zeros((50, 32))
    logits[:49, 0] = logits[49, 1] = 9
    logits[np.arange(29), np.arange(3, 32)] = logits[29:46, 2] = logits[46:49, 1] = logits[49, 3] = 5
    rig.write(kernel.routing.logits, logits)
    rig.run(kernel)


def test_a_decode_step_has_thread_blocks_only_for_the_chosen_experts(open_rig):
    rig = open_rig()
    _, up, down, _ = plan(rig, experts(rig, 1, 64, 3, width=64, inner=32))
    assert (up.grid, down.grid) == ((3 * 32 // 8,), (3 * 64 // 8,))


def test_rows_that_do_not_fit_the_workspace_take_several_passes(open_rig, monkeypatch):
    monkeypatch.setattr(session, "LARGE_PART_BYTES", 1 << 50)  # No card has room for it.
    rig = open_rig()
    kernel = experts(rig, 61, 4, 2, live=rig.live(0, 61))
    shrink_workspace(rig, workspace_wanted(kernel) // 2)
    assert len(plan(rig, kernel)) == 3 * LAUNCHES
    for live in (61, 22, 5):  # The last two end in the second pass, and in the first.
        rig.write(kernel.x, rig.normal(*kernel.x.shape))
        rig.write(kernel.live, [live])
        rig.run(kernel)


def test_the_order_of_the_rows_changes_no_bit(open_rig):
    """On a card the router lists an expert's rows in any order, so this is what makes the results repeatable."""
    rig = open_rig()
    kernel, order = experts(rig, 70, 4, 3, biases=BIASES), rig.rng.permutation(70)
    rig.run(kernel)
    expected = rig.contents(kernel.out)[order]
    for buffer in (kernel.x, kernel.routing.logits):
        rig.write(buffer, rig.contents(buffer)[order])
    rig.run(kernel)
    np.testing.assert_array_equal(rig.contents(kernel.out), expected)


@pytest.mark.usefixtures("least_shared_memory")
@pytest.mark.parametrize(
    ("count", "groups", "top_groups"), [(MOST_EXPERTS, MOST_EXPERTS // 2, MOST_EXPERTS // 2), (7000, 70, 3)]
)
def test_very_many_experts_and_groups_fit_the_least_shared_memory(open_rig, count, groups, top_groups):
    rig = open_rig(shared_bytes=99 << 10)
    routing = random_routing(rig, 4, count, top_k=34, groups=groups, top_groups=top_groups)
    rig.run(mixture(rig, routing, 8, 8))


def test_a_choice_bias_of_minus_infinity_bars_an_expert(open_rig):
    rig = open_rig()
    kernel = experts(rig, 3, 4, 2)
    logits = np.tile([9, 1, 2, 0], (3, 1))
    rig.write(kernel.routing.logits, logits * [-9, 1, 1, 1])
    rig.run(kernel := attrs.evolve(kernel, routing=attrs.evolve(kernel.routing, scoring="sigmoid")))
    expected = rig.contents(kernel.out).copy()
    rig.write(kernel.routing.logits, logits)
    barred = attrs.evolve(kernel.routing, choice_bias=rig.constant(np.array([-np.inf, 0, 0, 0])))
    rig.write(kernel.out, np.zeros(kernel.out.shape))
    rig.device.launch(attrs.evolve(kernel, routing=barred))
    np.testing.assert_array_equal(rig.device.read(kernel.out), expected)


def test_float32_logits_and_outputs(open_rig):
    rig = open_rig()
    kernel = experts(rig, 20, 4, 2, 43, 32)
    routing = attrs.evolve(kernel.routing, logits=rig.buffer(np.zeros((20, 4)), dtype="float32"))
    rig.write(routing.logits, clear_logits(rig, routing))
    rig.run(attrs.evolve(kernel, routing=routing, out=rig.output(20, 43, dtype="float32")))


def test_experts_past_a_limit_are_declined(open_rig):
    rig = open_rig()

    def empty(*shape, purpose=Purpose.ACTIVATION):
        return rig.allocate(tp.BufferSpec(shape=shape, dtype="bfloat16", purpose=purpose))

    kernel, inner = experts(rig, 1, 2, 1), PART_BYTES // 2
    too_many = attrs.evolve(kernel, routing=kernels.Routing(logits=empty(1, MOST_EXPERTS + 1), top_k=1))
    up, down = empty(inner, 64, purpose=Purpose.WEIGHT), empty(64, inner, purpose=Purpose.WEIGHT)
    too_wide = attrs.evolve(kernel, gate=None, up=up, down=down)
    assert [rig.device.supports(each) for each in (kernel, too_many, too_wide)] == [True, False, False]


@pytest.mark.parametrize(("tile", "rows"), [(16, 16), (32, 20), (64, 60), (128, 150)])
@pytest.mark.usefixtures("few_multiprocessors")
def test_each_tile_of_the_product_for_each_head(open_rig, tile, rows):
    rig = open_rig()
    kernel = kernels.HeadLinear(
        x=rig.buffer(rig.normal(rows, 3 * 200)),
        weight=random_matrices(rig, 3 * 136, 200),
        out=rig.output(rows, 3 * 136),
        live=rig.live(rows - 3, rows),
    )
    assert tile_of(plan(rig, kernel)[0]) == tile
    rig.run(kernel)
