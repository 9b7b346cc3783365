"""When the attention kernel with wgmma gives way to the one with mma.sync. These need the emulator."""

import pytest

import tokenplane as tp
from tests.plugins.cuda.attention_steps import AttentionStep, launch_of
from tests.plugins.cuda.test_planted_faults import plant

slow = pytest.mark.slow
SOURCE = "attention_wgmma.cu"


@pytest.mark.parametrize(
    ("options", "figures"), [({"wgmma": False}, {}), ({}, {"capability": 80})], ids=["off", "sm_80"]
)
def test_the_option_and_other_cards_keep_mma_sync(open_rig, plug, options, figures):
    rig = open_rig(options, **figures)
    assert launch_of(rig, AttentionStep(rig, [(20, 5)], group=2).kernel).function == "attend_prefill"


# The text, and what replaces it. Each is a way in which a card might differ from what the kernel assumes.
WRONG_RESULTS = {
    "values_in_another_order": ("summed_down_columns(values, step,", "summed_down_columns(values, step ^ 1,"),
    "queries_not_swizzled": ("swizzled<kPanelRowBytes>(query, chunk % kPanelChunks)", "query * 128 + chunk % 8 * 16"),
    "unused_slots_not_zeroed": ("is_inside ? row + slot : kRowOfZeros", "row + slot"),
    "single_rows_misplaced": ("to + slot * kPanelRowBytes", "to + (slot ^ 8) * kPanelRowBytes"),
    "scores_not_replaced": ("step > 0", "true"),
    "a_split_not_merged": ("merge_splits<kConsumerThreads>(a, sharing, task, tile);", ""),
}


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=() if name == "unused_slots_not_zeroed" else slow) for name in WRONG_RESULTS]
)
def test_a_planted_fault_gives_way_to_mma_sync_with_one_warning(open_rig, plug, monkeypatch, wgmma_warnings, fault):
    plant(monkeypatch, SOURCE, *WRONG_RESULTS[fault])
    rig = open_rig()
    for chunks in ([(100, 9)], [(0, 20), (40, 1)]):
        kernel = AttentionStep(rig, chunks, group=2).kernel
        rig.run(kernel)
        assert launch_of(rig, kernel).function == "attend_prefill"
    (warning,) = wgmma_warnings()
    assert SOURCE in warning
    assert "differed" in warning


@slow
def test_a_copy_that_never_arrives_traps_though_the_consumers_cannot(open_rig, plug, monkeypatch, tmp_path):
    is_last = "kOfValues && tile == tiles.count - 1"
    plant(monkeypatch, SOURCE, "expect(kTileBytes)", f"expect(kTileBytes + 16 * ({is_last}))")
    rig = open_rig({"cache_dir": tmp_path})
    with pytest.raises(tp.DeviceLostError, match="the kernel trapped"):
        rig.run(AttentionStep(rig, [(100, 9)], group=2).kernel)
