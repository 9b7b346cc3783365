"""Sample and LogProbabilities against float64, on each path of their search through a row's ranking."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.sampled_rows import LARGEST, Row, checked_draws, mask_words, sample_kernel
from tests.plugins.cuda.steps import plan
from tokenplane import Purpose, kernels
from tokenplane_cuda.planning.sampling import MOST_LOG_PROBABILITIES, WIDEST_ROW

pytestmark = pytest.mark.usefixtures("nan_padding")
each_generation = pytest.mark.parametrize("capability", [80, 90])
slow = pytest.mark.slow
LAST_UNIFORM = 1 - 2**-32
CUTS = (
    {},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 3000},
    {"top_p": 0.9},
    {"top_p": 1e-30},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 50, "top_p": 0.8, "min_p": 0.3},
    {"top_k": 2000, "top_p": 0.95, "min_p": 1e-3},
)


def confident(rig, width):
    """Logits like a trained model's: a few neighbours hold most of the mass, over a long tail."""
    logits = rig.normal(width, scale=2.0)
    logits[rig.rng.integers(0, min(width, 300), 12)] = 14 + rig.normal(12)
    return logits


def with_each_cut(rig, logits, **fields):
    rows = []
    for cut in CUTS:
        key, counter = int(rig.rng.integers(2**64, dtype=np.uint64)), int(rig.rng.integers(2**31))
        row = Row(logits=logits, key=key, counter=counter, **fields, **cut)
        rows.append(attrs.evolve(row, top_k=min(row.top_k, len(logits))))
    return rows


def random_edits(rig, width):
    return {
        "counts": rig.rng.integers(0, 8, width) * (rig.rng.random(width) < 0.3),
        "repetition": 1.3,
        "presence": 0.4,
        "frequency": -0.3,
        "biases": rig.normal(width),
        "allowed": rig.rng.random(width) < 0.7,
    }


# Sample


@pytest.mark.parametrize("width", [1, 2, 7, 255, 513, 1024, 1025, 5003])
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (90, "bfloat16"),
        (80, "float32"),
        pytest.param(80, "bfloat16", marks=slow),
        pytest.param(90, "float16", marks=slow),
    ],
)
def test_each_cut_at_odd_widths(open_rig, capability, dtype, width):
    rig = open_rig(capability=capability)
    rows = with_each_cut(rig, rig.normal(width), temperature=0.7) + with_each_cut(rig, confident(rig, width))
    checked_draws(rig, rows + with_each_cut(rig, rig.normal(width), **random_edits(rig, width)), dtype)


@slow
@each_generation
@pytest.mark.parametrize(("width", "dtype"), [(128_256, "bfloat16"), (151_936, "float16"), (262_400, "float32")])
def test_each_cut_at_real_vocabularies(open_rig, capability, width, dtype):
    rig = open_rig(capability=capability)
    for logits, fields in (
        (confident(rig, width), {}),
        (rig.normal(width), {}),
        (rig.normal(width), {"temperature": 1e6}),
        (confident(rig, width), random_edits(rig, width)),
    ):
        checked_draws(rig, with_each_cut(rig, logits, **fields), dtype)


def test_one_row_of_a_real_vocabulary_is_split_among_blocks_again_and_again(open_rig):
    rig = open_rig()
    rows = [Row(logits=logits, top_p=0.9, key=5) for logits in (confident(rig, 128_256), rig.normal(128_256))]
    assert plan(rig, sample_kernel(rig, rows[:1]))[0].grid == (1, 9)
    for row in rows:  # The second run finds the counters as the first left them.
        checked_draws(rig, [row])


@pytest.mark.usefixtures("few_multiprocessors")
def test_a_draw_does_not_depend_on_the_other_rows_or_on_the_split(open_rig):
    """Each `u` is where the running sum passes from one column to the next, so that the last bits decide the draw."""
    rig = open_rig()
    logits = np.float32(rig.normal(17_000))
    weights = np.sort(np.exp(logits.astype(np.float64)))[::-1]
    rows = [Row(logits=logits).drawing(weights[:place].sum() / weights.sum()) for place in (3, 900, 4000, 9000, 16_000)]
    assert [plan(rig, sample_kernel(rig, rows[:count]))[0].grid for count in (1, 5)] == [(1, 2), (5, 1)]
    alone = [checked_draws(rig, [row], "float32")[0] for row in rows]
    assert checked_draws(rig, rows[::-1], "float32") == alone[::-1]


@pytest.mark.parametrize("step", [1, -1], ids=["falling", "rising"])
def test_each_cut_when_the_best_columns_are_neighbours_and_overflow_the_list(open_rig, step):
    """A tokenizer numbers its tokens roughly by frequency."""
    rig = open_rig()
    logits = rig.normal(6000, scale=0.3) - np.log(np.arange(1, 6001))
    checked_draws(rig, with_each_cut(rig, logits[::step]) + with_each_cut(rig, logits[::step], temperature=0.5))


@pytest.mark.parametrize("width", [8, 4096])
def test_ties_are_ranked_by_column_and_both_zeros_tie(open_rig, width):
    rig = open_rig()
    row = Row(logits=np.resize([-0.0, 0.0], width))
    rows = [
        attrs.evolve(row, temperature=0),
        row.drawing(0),
        row.drawing(0.5 - 2**-32),
        row.drawing(0.5),
        row.drawing(LAST_UNIFORM),
        attrs.evolve(row, top_p=0.75).drawing(LAST_UNIFORM),
        attrs.evolve(row, top_k=width - 3).drawing(LAST_UNIFORM),
    ]
    assert checked_draws(rig, rows) == [0, 0, width // 2 - 1, width // 2, width - 1, width * 3 // 4 - 1, width - 4]


@pytest.mark.parametrize("temperature", [1e-6, 1e6])
@pytest.mark.parametrize("scale", [1e-42, 1e-6, 1.0, 1e7, 5e37])
def test_extreme_temperatures_and_logits(open_rig, temperature, scale):
    rig = open_rig()
    checked_draws(rig, with_each_cut(rig, rig.normal(3001, scale=scale), temperature=temperature), "float32")


@pytest.mark.parametrize("peak", [-LARGEST, -1e9, -20.0, 20.0, 1e9, LARGEST])
def test_a_cold_draw_among_many_neighbouring_floats(open_rig, peak):
    rig = open_rig()
    neighbour = np.nextafter(np.float32(peak), np.float32(0))
    logits = np.where(rig.rng.random(3001) < 0.5, np.float32(peak), neighbour)
    checked_draws(rig, with_each_cut(rig, logits, temperature=1e-6), "float32")


def test_min_p_cuts_between_two_neighbouring_floats(open_rig):
    """The lower one weighs exp(-2^-19 / 1e-6), which is 0.148."""
    row = Row(logits=np.array([20 - 2**-19, 20]), temperature=1e-6).drawing(LAST_UNIFORM)
    assert checked_draws(open_rig(), [attrs.evolve(row, min_p=min_p) for min_p in (0.14, 0.16)], "float32") == [0, 1]


def test_the_last_uniform_draws_no_column_that_was_dropped(open_rig):
    rig = open_rig()
    for width in (40, 3001):
        edits = {"allowed": np.arange(width) % 3 > 0}
        rows = [row for _ in range(3) for row in with_each_cut(rig, rig.normal(width, scale=3.0), **edits)]
        assert all(column % 3 for column in checked_draws(rig, [row.drawing(LAST_UNIFORM) for row in rows]))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
def test_a_greedy_row_gives_what_argmax_gives(open_rig, dtype):
    rig = open_rig()
    logits = np.round(rig.normal(7, 17_003))
    logits[1], logits[2, -1], logits[3, 9000], logits[4, -1], logits[5, 0] = -3, 9, np.nan, -np.inf, np.inf
    kernel = sample_kernel(rig, [Row(logits=row, temperature=0) for row in logits], dtype)
    argmax = kernels.Argmax(x=kernel.x, out=rig.output(7, dtype="int32"))
    rig.device.launch(kernel)
    rig.device.launch(argmax)
    expected = np.where(np.isfinite(logits).all(axis=1), logits.argmax(axis=1), -1).tolist()
    assert rig.read(kernel.out).tolist() == rig.read(argmax.out).tolist() == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_with_no_result_and_padding_rows_are_not_counted(open_rig, temperature):
    rig = open_rig()
    row = Row(logits=rig.normal(1500), temperature=temperature, counts=np.zeros(1500, int))
    only_last = np.arange(1500) == 1499
    rows = [
        attrs.evolve(row, allowed=np.zeros(1500, bool)),
        attrs.evolve(row, logits=np.where(only_last, np.nan, 0), allowed=~only_last),
        attrs.evolve(row, logits=np.where(only_last, -np.inf, 0)),
        attrs.evolve(row, logits=np.full(1500, -3e38), biases=np.full(1500, -LARGEST), allowed=only_last),
        row,
    ]
    assert checked_draws(rig, rows, live=rig.live(4, 5)) == [-1, -1, -1, 1499]


@pytest.mark.parametrize("width", [61, 64, 68])
def test_each_edit_is_rounded_to_float32(open_rig, width):
    """A bias takes away what each edited logit should be. So all tie at 0, and one wrong bit would break the tie."""
    rig = open_rig()
    rows = []
    for recent in ((), (5, width - 1, 5), (0,)):
        edits = random_edits(rig, width) | {"biases": None, "allowed": None, "recent": recent}
        row = Row(logits=np.float32(rig.normal(width)), min_p=1.0, **edits)
        row = attrs.evolve(row, biases=-row.edited(row.logits))
        rows += [row.drawing(0), row.drawing(0.5), row.drawing(LAST_UNIFORM)]
    assert checked_draws(rig, rows, "float32") == [0, width // 2, width - 1] * 3


def test_an_overflow_is_clamped_after_the_bias(open_rig):
    row = Row(logits=np.array([1e38, 1e37, 2e38]), temperature=0, counts=np.array([0, 1, 1]), repetition=1e-6)
    assert checked_draws(open_rig(), [row, attrs.evolve(row, biases=np.array([0, -LARGEST, 0]))]) == [1, 1]


def test_the_last_rows_of_huge_logits_and_tables(open_rig):
    """The emulator runs only the last block. Each edit rules out one of the best four logits."""
    rig, width, count = open_rig(last_blocks=1), 2**18 + 256, 2**14 + 1

    def ending_in(last_row, rows, dtype, purpose=Purpose.INPUT):
        buffer = rig.allocate(tp.BufferSpec(shape=(rows, len(last_row)), dtype=dtype, purpose=purpose))
        rig.device.write(buffer, last_row[None], start=rows - 1)
        return buffer

    columns, logits = np.arange(width), rig.normal(width)
    logits[-4:] = 20, 21, 22, 23
    tables = {}
    for name, index_name, table in (
        ("counts", "count_rows", ending_in(np.int32(columns == width - 1), count, "int32")),
        ("biases", "bias_rows", ending_in(np.where(columns == width - 2, -9.0, 0), count, "float32")),
        ("masks", "mask_rows", ending_in(mask_words(columns != width - 3), 2**18, "int32")),
    ):
        tables |= {name: table, index_name: rig.indices([table.shape[0] - 1] * count, range(table.shape[0]))}
    tables["count_rows"] = rig.indices([-1] * (count - 1) + [count - 1], range(-1, count))
    kernel = kernels.Sample(
        x=ending_in(logits, count, "bfloat16", Purpose.ACTIVATION),
        settings=rig.buffer([Row(logits=logits, temperature=0.01, repetition=2).settings] * count, dtype="float32"),
        top_k=rig.indices([0] * count, range(1)),
        keys=rig.buffer(np.ones((count, 2)), dtype="int32"),
        counters=rig.buffer([0] * count, dtype="int32"),
        out=rig.output(count, dtype="int32"),
        **tables,
    )
    outputs = {"out": rig.output(count, 3, dtype="float32"), "columns": rig.output(count, 3, dtype="int32")}
    wanted = rig.indices([2] * count, range(3))
    rig.device.launch(kernel)
    rig.device.launch(kernels.LogProbabilities(x=kernel.x, tokens=kernel.out, wanted=wanted, **outputs))
    assert rig.read(outputs["columns"], count - 1).tolist() == [[width - 4, width - 1, width - 2]]
    assert rig.read(kernel.counts, count - 1)[0, -4:].tolist() == [2, 0, 0, 1]


# LogProbabilities


def log_probabilities_kernel(rig, logits, tokens, wanted, k, dtype="bfloat16"):
    return kernels.LogProbabilities(
        x=rig.buffer(logits, dtype=dtype),
        tokens=rig.buffer(tokens, dtype="int32"),
        wanted=rig.indices(wanted, range(-1, k + 1)),
        out=rig.output(len(tokens), 1 + k, dtype="float32"),
        columns=rig.output(len(tokens), 1 + k, dtype="int32"),
    )


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "k"),
    [
        (90, "bfloat16", 1, 1),
        (80, "float16", 13, 13),
        (90, "float32", 700, 0),
        (80, "float32", 3001, MOST_LOG_PROBABILITIES),
        (90, "bfloat16", 17_003, 20),
        pytest.param(80, "bfloat16", 128_256, 20, marks=slow),
        pytest.param(90, "float16", 262_400, 20, marks=slow),
    ],
)
def test_log_probabilities_of_rows_in_any_order(open_rig, capability, dtype, width, k):
    rig = open_rig(capability=capability)
    rising = np.linspace(-30, 5, width)
    logits = [confident(rig, width), rig.normal(width), rising, rising[::-1], np.resize([-0.0, 0.0], width), rising]
    tokens, wanted = rig.rng.integers(0, width, 6), [k, k // 2, k, k, k, 0]
    kernel = log_probabilities_kernel(rig, logits, tokens, wanted, k, dtype)
    rig.device.launch(kernel)
    found, found_columns = rig.read(kernel.out), rig.read(kernel.columns)
    for index, row in enumerate(rig.contents(kernel.x).astype(np.float64)):
        columns = [tokens[index], *np.argsort(-row, kind="stable")[: wanted[index]]]
        assert found_columns[index, : len(columns)].tolist() == columns
        expected = row[columns] - np.logaddexp.reduce(row)
        np.testing.assert_allclose(found[index, : len(columns)], expected, rtol=3e-7, atol=1e-6)
    rig.verify_unchanged("a kernel changes nothing but its outputs", kernel.writes)


def test_log_probabilities_mark_bad_rows_and_tokens(open_rig):
    rig = open_rig()
    logits = rig.normal(7, 1501)
    logits[0, 3], logits[1, -1], logits[2, 700] = np.nan, np.inf, -np.inf
    kernel = log_probabilities_kernel(rig, logits, [0, 0, 0, -1, 1501, 0, 1500], [2, 0, 2, 2, 0, -1, 2], 2)
    rig.device.launch(kernel)
    assert rig.read(kernel.columns)[[0, 1, 2, 3, 4, 6], 0].tolist() == [-1, -1, -1, -1, -1, 1500]


# Limits


@slow
def test_the_widest_row_can_be_all_ties(open_rig):
    row = Row(logits=np.zeros(WIDEST_ROW), top_k=WIDEST_ROW - 1).drawing(LAST_UNIFORM)
    assert checked_draws(open_rig(), [row]) == [WIDEST_ROW - 2]


def test_values_past_the_limits_are_declined(open_rig):
    rig = open_rig()
    wide = rig.allocate(tp.BufferSpec(shape=(1, WIDEST_ROW + 1), dtype="bfloat16"))
    assert not rig.device.supports(attrs.evolve(sample_kernel(rig, [Row(logits=np.zeros(8))]), x=wide))
    many = log_probabilities_kernel(rig, np.zeros((1, 2000)), [0], [0], MOST_LOG_PROBABILITIES + 1)
    assert not rig.device.supports(many)
