"""Long sequences are split among thread blocks in every kind of step. Each run is checked against float64."""

import attrs
import numpy as np
import pytest

from tests.plugins.cuda.attention_steps import AttentionStep, launch_of, log_tasks, positions_of_blocks
from tests.plugins.cuda.steps import shrink_workspace

pytestmark = pytest.mark.usefixtures("nan_padding")
each_generation = pytest.mark.parametrize("capability", [80, 90])
slow = pytest.mark.slow


@pytest.fixture
def open_counting_rig(open_rig, monkeypatch):
    log_tasks(monkeypatch)
    return open_rig


def short(count, rows=1):
    return [(5 + 7 * index % 90, rows) for index in range(count)]


@pytest.mark.parametrize(
    ("capability", "chunks", "tree"),
    [
        pytest.param(90, [(31_999, 1)], 0, id="alone"),
        pytest.param(90, [*short(40), (31_999, 1), *short(23)], 0, id="batch_64"),
        pytest.param(90, [*short(300), (31_999, 1), *short(299)], 0, id="batch_600"),
        pytest.param(80, [(31_999, 1), *short(20), (0, 700)], 0, id="mixed-80", marks=slow),
        pytest.param(90, [(31_999, 1), *short(20), (0, 200)], 0, id="mixed-90"),
        pytest.param(80, [*short(9, 4), (31_996, 4)], 0, id="chains-80"),
        pytest.param(90, [*short(9, 4), (31_996, 4)], 0, id="chains-90", marks=slow),
        pytest.param(80, [(31_992, 8), *short(9, 8)], 8, id="trees-80", marks=slow),
        pytest.param(90, [(31_992, 8), *short(9, 8)], 8, id="trees-90"),
    ],
)
def test_no_block_takes_over_a_sixtieth_of_a_sequence_of_32000(open_counting_rig, capability, chunks, tree):
    rig = open_counting_rig(capability=capability)
    taken = positions_of_blocks(rig, AttentionStep(rig, chunks, group=2, kv_heads=1, tree=tree).kernel)
    longest_prefill = max(rows for _, rows in chunks)
    assert taken.max() <= max(32_000 / 60, longest_prefill + 127)
    assert taken.sum() >= sum(first + rows for first, rows in chunks)


def test_one_sequence_of_a_1b_model_fills_a_large_card(open_counting_rig):
    rig = open_counting_rig()
    taken = positions_of_blocks(rig, AttentionStep(rig, [(2300, 1)], group=4, kv_heads=8).kernel)
    assert len(taken) >= rig.device.backend._session.card.multiprocessors


@pytest.mark.usefixtures("few_multiprocessors")
def test_a_batch_of_equal_lengths_that_fills_the_card_is_not_split(open_counting_rig):
    rig = open_counting_rig()
    taken = positions_of_blocks(rig, AttentionStep(rig, [(511, 1)] * 9, group=2, kv_heads=1).kernel)
    assert taken.tolist() == [512] * 9


@each_generation
@pytest.mark.parametrize("rows", [1, 3], ids=["decode", "chains"])
@pytest.mark.usefixtures("few_multiprocessors")
def test_one_launch_serves_any_lengths_with_the_same_bits_each_time(open_rig, capability, rows):
    rig = open_rig(capability=capability)
    lengths = [1500, 900, 600, 300, 40, 0]
    step = AttentionStep(rig, [(length, rows) for length in lengths], group=3, kv_heads=1)
    for _ in range(4):  # Each run finds the counters as the one before left them.
        chosen = rig.rng.permutation(lengths) * rig.rng.uniform(0.5, 1, len(lengths))
        step.load([(int(length), int(rig.rng.integers(0, rows + 1) or rows > 1)) for length in chosen])
        rig.run(step.kernel)
    first = rig.device.read(step.kernel.out)
    rig.device.launch(step.kernel)
    assert rig.device.read(step.kernel.out).tobytes() == first.tobytes()


@each_generation
@pytest.mark.usefixtures("few_multiprocessors")
def test_the_spare_blocks_suffice_when_every_sequence_is_just_over_its_share(open_counting_rig, capability):
    rig = open_counting_rig(capability=capability)
    uses_wgmma = rig.device.backend._session.card.has_wgmma
    sequences = 3 if uses_wgmma else 7  # One fewer than the blocks that fill four multiprocessors.
    taken = positions_of_blocks(rig, AttentionStep(rig, [(510, 2)] * sequences, group=2, kv_heads=1).kernel)
    assert taken.tolist() == [256] * 2 * sequences


@pytest.mark.parametrize(
    "chunks", [[(1200, 1), (7, 1), (800, 1)], [(1200, 1), (0, 9), (800, 3)]], ids=["decode", "mixed"]
)
@pytest.mark.parametrize("parts", [0, 7, 20])
def test_a_small_workspace_means_fewer_splits_and_is_never_overrun(open_rig, chunks, parts):
    rig = open_rig()
    session, part_bytes = rig.device.backend._session, 2 * parts * 4 * (64 + 4)
    shrink_workspace(rig, part_bytes)
    past_the_end, guard = session.site.parts_address + part_bytes, np.full(1 << 16, 7, np.uint8)
    with session.context:
        session.streams.upload(past_the_end, guard)
    rig.run(AttentionStep(rig, chunks, group=2, kv_heads=2).kernel)
    with session.context:
        assert (session.streams.download(past_the_end, len(guard)) == guard).all()


@pytest.mark.parametrize(
    ("capability", "head_size"),
    [(80, 64), (90, 64), *(pytest.param(90, size, marks=slow) for size in (7, 128, 256, 300, 571))],
)
@pytest.mark.parametrize("chunks", [[(1400, 1), (5, 1)], [(5, 3), (1400, 9), (700, 1)]], ids=["decode", "mixed"])
def test_a_window_a_mask_a_softcap_and_sinks_across_splits(open_counting_rig, capability, chunks, head_size):
    rig = open_counting_rig(capability=capability)
    window = 1100 if head_size <= 256 else 600
    step = AttentionStep(
        rig, chunks, group=2, kv_heads=2 if head_size <= 256 else 1, head_size=head_size, window=window, tree=8
    )
    heads = step.kernel.out.shape[1] // head_size
    kernel = attrs.evolve(step.kernel, softcap=4.0, sinks=rig.constant(np.linspace(9, 6, heads)))
    assert positions_of_blocks(rig, kernel).max() <= 0.6 * window  # The sink must count once, not in each split.


@each_generation
def test_a_tree_of_several_tiles_of_queries_is_split(open_counting_rig, capability):
    rig = open_counting_rig(capability=capability)
    step = AttentionStep(rig, [(3, 2), (2100, 37)], group=4, kv_heads=1, tree=37)
    assert positions_of_blocks(rig, step.kernel).max() <= 1200


@each_generation
def test_a_sequence_whose_rows_are_mostly_padding_is_split_like_a_decoding_one(open_counting_rig, capability):
    rig = open_counting_rig(capability=capability)
    step = AttentionStep(rig, [(2047, 300)], group=64, kv_heads=1)
    step.load([(2047, 1)])
    rig.write(step.kernel.batch.starts, [0, 300])
    assert positions_of_blocks(rig, step.kernel).max() <= 512


def test_a_step_that_cannot_be_long_has_no_spare_blocks(open_rig):
    rig = open_rig()
    call = launch_of(rig, AttentionStep(rig, [(100, 1)] * 5, group=2, kv_heads=2).kernel)
    assert call.grid == (10,)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=slow if seed >= 4 else ()) for seed in range(40)])
def test_random_steps_on_random_cards(open_counting_rig, seed):
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    rig = open_counting_rig(capability=one_of(80, 90), multiprocessors=one_of(2, 7, 132, 400))
    most_rows = one_of(1, 4, 40)
    chunks = [
        (int(random.integers(one_of(30, 400, 2500))), int(random.integers(1, one_of(1, most_rows) + 1)))
        for _ in range(one_of(1, 2, 5, 9))
    ]
    step = AttentionStep(
        rig,
        chunks,
        group=one_of(1, 4, 19),
        kv_heads=one_of(1, 3),
        window=one_of(None, int(random.integers(1, 1500))),
        tree=one_of(0, most_rows),
        block_size=one_of(5, 16, 16, 32),
    )
    assert len(positions_of_blocks(rig, step.kernel, part_bytes=one_of(20_000, 200_000, 8_000_000))) >= len(chunks)
