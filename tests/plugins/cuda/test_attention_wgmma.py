"""The attention kernel with wgmma, against float64. test_attention_splits.py has its splits."""

import attrs
import pytest

from tests.plugins.cuda.attention_steps import AttentionStep, launch_of

pytestmark = pytest.mark.usefixtures("nan_padding")
slow = pytest.mark.slow
each_head = pytest.mark.parametrize("head_size", [64, 128, pytest.param(256, marks=slow)])


def run_with_wgmma(rig, kernel):
    """On a real card of another generation, the step is still checked."""
    if rig.device.backend._session.card.has_wgmma:
        assert launch_of(rig, kernel).function == "attend_wgmma"
    rig.run(kernel)


@each_head
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=slow)])
def test_causal_prefills_of_several_tiles_that_go_round_the_ring(open_rig, head_size, dtype):
    rig = open_rig({"dtype": dtype})
    chunks = [(0, 50), (16 * 40 - 3, 45), (7, 1), (0, 1)]
    run_with_wgmma(rig, AttentionStep(rig, chunks, group=3, kv_heads=2, head_size=head_size).kernel)


@each_head
def test_a_window_a_tree_a_softcap_and_sinks_together(open_rig, head_size):
    rig = open_rig()
    step = AttentionStep(rig, [(500, 70), (120, 20)], group=2, kv_heads=1, head_size=head_size, window=300, tree=60)
    run_with_wgmma(rig, attrs.evolve(step.kernel, softcap=4.0, sinks=rig.constant([7.0, 3.0])))


@pytest.mark.parametrize("window", [1, 5, 16, 129])
def test_nan_in_the_slots_on_both_sides_of_a_window_at_every_offset_in_a_block(open_rig, window):
    rig = open_rig()
    chunks = [(160 + offset, 2) for offset in range(16)]
    run_with_wgmma(rig, AttentionStep(rig, chunks, group=1, kv_heads=1, window=window).kernel)


@pytest.mark.parametrize(
    ("group", "head_size", "block_size"),
    [(1, 64, 32), (7, 80, 48), (130, 64, 256), pytest.param(2, 136, 16, marks=slow)],
    ids=str,
)
def test_other_groups_heads_and_blocks(open_rig, group, head_size, block_size):
    rig = open_rig()
    chunks = [(290, 1 + 140 // group), (3, 2)]
    run_with_wgmma(rig, AttentionStep(rig, chunks, group=group, head_size=head_size, block_size=block_size).kernel)


@pytest.mark.parametrize(
    "pool",
    [{"block_size": 8}, {"head_size": 32}, {"head_size": 100}, {"head_size": 264}, {"dtype": "float16"}],
    ids=str,
)
def test_what_its_copies_cannot_bring_keeps_mma_sync(open_rig, pool):
    rig = open_rig()
    assert launch_of(rig, AttentionStep(rig, [(20, 5)], group=2, **pool).kernel).function == "attend_prefill"


def test_a_graph_replays_it_with_other_lengths(open_rig):
    rig = open_rig()
    step = AttentionStep(rig, [(700, 1), (200, 70)], group=2, kv_heads=1)
    with rig.device.capture([step.kernel]) as trace:
        for chunks in ([(700, 1), (200, 70)], [(0, 66), (650, 5)], [(0, 0), (3, 2)]):
            step.load(chunks)
            rig.replay(trace, [step.kernel])
