"""`Sample`: its edits, its cuts and its draw. Most tests spread their rows' draws over the whole distribution."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.sampling import (
    LARGEST_U,
    integers,
    mixed_cuts,
    random_edits,
    sample,
    settings_of,
)
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.oracle.precision import LARGEST

pytestmark = pytest.mark.sampling

ROWS, WIDTH = 12, 200


def logits(rig, width=WIDTH, rows=ROWS, scale=1.5):
    return rig.normal(rig.rows(rows), width, scale=scale)


def repeated(rig, row, rows=ROWS):
    return np.tile(row, (rig.rows(rows), 1))


def with_everything(rig, x, **changes):
    rows, width = x.shape
    return sample(rig, x, **random_edits(rig, rows, width) | mixed_cuts(width) | changes)


def expect_columns(rig, kernel, columns, rule):
    """For a case whose arithmetic is exact, where the oracle would also allow a neighbour."""
    rig.run(kernel)
    Estimate.exactly(np.resize(columns, kernel.out.shape)).check(rig.contents(kernel.out), rule, kernel.out)


@pytest.mark.essential
@pytest.mark.parametrize("rows", [1, 6])
def test_a_real_vocabulary(rig, rows):
    rig.run(with_everything(rig, logits(rig, 49_152, rows, scale=2.5)))


@pytest.mark.parametrize("width", [1, 2, 7, 31, 32, 33, 1001, 4099])
def test_awkward_widths(rig, width):
    rig.run(sample(rig, logits(rig, width, 6), **mixed_cuts(width)), with_everything(rig, logits(rig, width, 6)))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
def test_dtypes_of_the_logits(rig, dtype):
    rig.run(with_everything(rig, rig.buffer(logits(rig), dtype=dtype, name="x")))


# The draw


def test_each_row_has_its_own_temperature_from_the_whole_range(rig):
    rig.run(sample(rig, logits(rig, scale=3), temperature=[1e-6, 1e6, 0, 1e-3, 0.1, 0.5, 2, 10, 1e3]))


def test_logits_far_from_zero_and_far_apart(rig):
    x = logits(rig)
    x[0::4] += 200
    x[1::4] -= 200
    x[2::4] *= rig.precision.largest / 32
    x[3::4, ::2] = -rig.precision.largest * 0.99
    rig.run(sample(rig, x, temperature=[1, 1e6, 1e-6]))


def test_every_bit_of_the_key_and_the_counter_counts(rig):
    kernel = sample(rig, np.zeros((rig.rows(8), 256)))
    keys = [[0, 0], [-1, -1], [-1, 0], [0, -1], [-(2**31), 1], [1, -(2**31)], [2**31 - 1, 2**31 - 1], [2**24 + 1, 0]]
    rig.write(kernel.keys, keys[: rig.rows(8)])
    for counters in ([0, 1], [2**31 - 1, 2**24 + 1]):
        rig.write(kernel.counters, np.resize(counters, rig.rows(8)))
        rig.run(kernel)


def test_the_lowest_and_the_highest_draw_give_a_column_that_is_kept(rig):
    x = logits(rig)
    x[:, ::2] = -1000  # These weigh nothing.
    rig.run(sample(rig, x, draws=LARGEST_U, **mixed_cuts(WIDTH)), sample(rig, x, draws=0, **mixed_cuts(WIDTH)))
    rig.run(with_everything(rig, x, draws=LARGEST_U))


def test_a_draw_reaches_far_into_a_long_tail(rig):
    x = logits(rig, 20_011, 3, scale=0.5)
    x[:, 7] = 10  # It weighs about as much as all the others.
    rig.run(sample(rig, x, draws=[0.6, 0.9, 0.99], top_p=[1, 0.95, 1]))


def test_a_running_sum_that_only_equals_the_draw_does_not_pass_it(rig):
    kernel = sample(rig, repeated(rig, [3, -1000, 3, 3, 3]), draws=[0, 0.25, 0.5, 0.75])
    expect_columns(rig, kernel, [0, 2, 3, 4], "Sample gives the first column whose running sum passes the draw")


@pytest.mark.parametrize("width", [WIDTH, 4099])
@pytest.mark.parametrize("ties", ["all", "few_values", "signed_zeros"])
def test_ties_are_ranked_by_column(rig, ties, width):
    x = {
        "all": repeated(rig, np.full(width, -1.5), 6),
        "few_values": np.round(logits(rig, width, 6)).clip(max=2),
        "signed_zeros": repeated(rig, np.where(np.arange(width) % 2, 0.0, -0.0), 6),
    }[ties]
    rig.run(sample(rig, x, **mixed_cuts(width)))


def test_logits_that_differ_in_their_last_bit_do_not_tie(rig):
    x = 1 + np.array([rig.rng.permutation(WIDTH) for _ in range(rig.rows(6))]) * 2.0**-23
    x[1::2] *= -1
    rig.run(sample(rig, rig.buffer(x, dtype="float32", name="x"), **mixed_cuts(WIDTH)))


# The cuts


def test_top_k(rig):
    top_k = [1, 2, 3, 17, 64, 65, WIDTH - 1, WIDTH]
    for draws in (None, 0.9999):
        rig.run(sample(rig, logits(rig, scale=0.5), top_k=top_k, draws=draws))


def test_top_p(rig):
    for draws in (None, 0.9999):
        rig.run(sample(rig, logits(rig), top_p=[1e-30, 0.1, 0.5, 0.9, 0.99], temperature=[0.6, 1.7], draws=draws))


def test_min_p(rig):
    for draws in (None, 0.9999):
        rig.run(sample(rig, logits(rig), min_p=[1, 0.5, 0.1, 0.01, 1e-30], temperature=[0.6, 1.7], draws=draws))


def test_top_p_follows_top_k_and_min_p_follows_both(rig):
    x = repeated(rig, rig.rng.permutation(-np.arange(WIDTH) / 16))
    rig.run(sample(rig, x, top_k=[20, 0, 24], top_p=0.7, min_p=[0, 0.25, 0.3], draws=[0.99, 0.5]))


def test_a_cut_that_is_met_exactly(rig):
    x = repeated(rig, [2, -1000, 2, 2, 2])
    kernel = sample(rig, x, top_p=[0.25, 0.5, 0.75], draws=0.99)
    expect_columns(rig, kernel, [0, 2, 3], "top-p stops at the first column whose running sum reaches top_p")
    expect_columns(rig, sample(rig, x, min_p=1, draws=0.99), 4, "min-p keeps a weight that equals min_p")


# The edits


@pytest.mark.parametrize(
    ("penalty", "values"),
    [("repetition", [1.3, 0.5, 4, 1e-6, 1e6]), ("presence", [1.5, -2, 0.4]), ("frequency", [0.7, -0.3, 2])],
    ids=["repetition", "presence", "frequency"],
)
def test_each_penalty(rig, penalty, values):
    x = logits(rig)
    rig.run(sample(rig, x, counts=rig.rng.integers(0, 7, x.shape), temperature=[1, 1, 1, 0], **{penalty: values}))


def test_a_column_that_an_output_holds_very_often(rig):
    x = logits(rig)
    rig.run(sample(rig, x, counts=rig.rng.integers(0, 2**19, x.shape), frequency=[2.0**-16, -1e-5]))


def test_biases(rig):
    x = logits(rig)
    biases = rig.normal(*x.shape, scale=2)
    biases[1::4, ::3], biases[2::4, -2:] = -100, 100
    rig.run(sample(rig, x, biases=biases, temperature=[0.5, 2, 0]))


def test_the_edits_come_in_their_order_and_before_the_cuts(rig):
    x = logits(rig)
    rig.run(with_everything(rig, x, repetition=[3, 0.4], presence=[2, -2, 1], biases=rig.normal(*x.shape, scale=2)))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
def test_the_edits_keep_the_precision_of_float32(rig, dtype):
    x = rig.buffer(np.full((rig.rows(4), WIDTH), 8.0), dtype=dtype, name="x")
    steps = np.array([rig.rng.permutation(WIDTH) for _ in range(x.shape[0])])
    rig.run(sample(rig, x, biases=steps * 2.0**-20, temperature=[0, 1]))
    rig.run(sample(rig, x, counts=2 * steps, frequency=-(2.0**-20), temperature=[0, 1]))


def test_an_edit_that_makes_a_tie_leaves_the_order_to_the_columns(rig):
    x = np.round(logits(rig))
    rig.run(sample(rig, x, biases=np.where(x == 0, -0.0, -x), **mixed_cuts(WIDTH)))
    rig.run(sample(rig, x, counts=rig.rng.integers(0, 6, x.shape), repetition=2, frequency=1, **mixed_cuts(WIDTH)))


def test_an_edit_that_overflows_is_clamped(rig):
    largest = LARGEST["float32"]
    x = repeated(rig, rig.rng.uniform(0.6, 0.9, 16) * largest, 8)
    x[1::2] *= -1
    allowed = np.ones(x.shape, bool)
    allowed[:, :3] = False  # They must stay below a column that was clamped to the lowest value.
    same = {"x": rig.buffer(x, dtype="float32", name="x"), "allowed": allowed, "temperature": [0, 0, 1, 1, 1e6, 1e6]}
    rig.run(sample(rig, biases=x, **same), sample(rig, counts=np.ones(x.shape), repetition=[1e-6, 1e6], **same))


@pytest.mark.parametrize("width", [33, 64, 1001])
def test_masks(rig, width):
    x = logits(rig, width)
    allowed = rig.rng.random(x.shape) < 0.5
    allowed[np.arange(len(x)), x.argmax(axis=1)] = False
    for row, column in zip(range(1, len(x), 3), (0, 31, 32, width - 1), strict=False):
        allowed[row] = np.arange(width) == column
    rig.run(sample(rig, x, allowed=allowed, **mixed_cuts(width)))


def test_a_forbidden_column_is_never_drawn_however_few_are_left(rig):
    x = logits(rig)
    allowed = rig.rng.random(x.shape).argsort(axis=1) < 3
    x[~allowed] += 1000
    rig.run(sample(rig, x, allowed=allowed, top_k=[0, 10, WIDTH], temperature=[1, 1e6], draws=[0.5, *[LARGEST_U] * 4]))


def test_a_mask_that_allows_nothing_gives_minus_one_and_counts_nothing(rig):
    x = logits(rig, 70)
    allowed = np.zeros(x.shape, bool)
    allowed[4::5] = True
    rig.run(with_everything(rig, x, allowed=allowed))


def test_a_row_may_leave_out_any_table_and_rows_may_share_biases_and_masks(rig):
    kernel = with_everything(rig, logits(rig))
    rows = np.arange(kernel.out.shape[0])
    rig.write(kernel.count_rows, np.where(rows & 1, -1, rows))
    rig.write(kernel.bias_rows, np.where(rows & 2, -1, rig.contents(kernel.bias_rows)[0]))
    rig.write(kernel.mask_rows, np.where(rows & 4, -1, rig.contents(kernel.mask_rows)[0]))
    rig.run(kernel)


# The counts


def test_each_draw_is_counted_and_penalised_in_the_next_launch(rig):
    x = logits(rig, 9)
    kernel = sample(rig, x, counts=rig.rng.integers(0, 2, x.shape), temperature=[0, 1], repetition=1.2, frequency=0.8)
    for _ in range(5):
        rig.run(kernel)


def test_a_draw_is_counted_even_with_neutral_penalties(rig):
    x = logits(rig)
    rig.run(sample(rig, x, counts=np.zeros(x.shape), **mixed_cuts(WIDTH)))


@pytest.mark.parametrize("length", [1, 5, 70])
def test_recent_columns_are_penalised_and_nothing_is_counted(rig, length):
    x = logits(rig, 12)
    counts, recent = rig.rng.integers(0, 4, x.shape), rig.rng.integers(-1, 12, (len(x), length))
    recent[:, -1] = x.argmax(axis=1)
    recent[1::2, length // 2 :] = x[1::2].argmax(axis=1, keepdims=True)
    recent[2::3, 0] = -1
    penalties = {"repetition": 1.5, "presence": 1, "frequency": [0.9, 2 / length]}
    kernel = sample(rig, x, counts=counts * (x < 1), recent=recent, temperature=[1, 1, 0], **penalties)
    rig.run(kernel)
    rig.write(kernel.count_rows, np.resize([0, 0, 0, -1], len(x)))  # As the draft tokens of one sequence do.
    rig.run(kernel)


# Other rows


@pytest.mark.parametrize("width", [7, 1001])
def test_a_row_that_is_not_finite_gives_minus_one_and_counts_nothing(rig, width):
    x = logits(rig, width, 14)
    spoiled = [(column, value) for column in (0, width // 2, -1) for value in (np.nan, np.inf, -np.inf)]
    for row, (column, value) in zip(x, spoiled, strict=False):
        row[column] = value
    allowed = np.ones(x.shape, bool)
    allowed[:, 0] = False  # A mask does not excuse it.
    rig.run(sample(rig, x, **mixed_cuts(width)), with_everything(rig, x, allowed=allowed))


def test_padding_rows_may_hold_anything_and_count_nothing(rig):
    rows = rig.rows(ROWS)
    for count in (0, 1, rows - rows // 3):
        x = logits(rig)
        x[count + 1 :: 2] = np.nan
        kernel = with_everything(rig, x, live=rig.live(count, rows))
        settings, counters = rig.contents(kernel.settings).copy(), rig.contents(kernel.counters).copy()
        settings[count + 2 :], counters[count + 2 :] = np.nan, -1
        rig.write(kernel.settings, settings)
        rig.write(kernel.counters, counters)
        rig.run(kernel)


def test_a_draw_is_the_same_in_any_row_of_any_batch(rig):
    """Each draw is aimed at a boundary. Either side is right, but it must always be the same side."""
    width, rule = 8209, "a row of Sample gives the same column whatever its place and the other rows are"
    x = rig.buffer(logits(rig, width, 6, scale=0.3), name="x")
    weights = np.sort(np.exp(rig.contents(x).astype(np.float64)))
    first = sample(rig, x, draws=weights[:, width // 2 :].sum(axis=1) / weights.sum(axis=1))
    rig.run(first)
    for rows in map(rig.rows, (1, 9)):
        kernel = sample(rig, logits(rig, width, rows), **mixed_cuts(width))
        places = np.arange(rows)[::-1][: x.shape[0]]
        for name in ("x", "settings", "top_k", "keys", "counters"):
            data = rig.contents(getattr(kernel, name)).copy()
            data[places] = rig.contents(getattr(first, name))[: len(places)]
            rig.write(getattr(kernel, name), data)
        rig.run(kernel)
        expected = Estimate.exactly(rig.contents(first.out)[: len(places)])
        expected.check(rig.contents(kernel.out)[places], rule, f"the draws, among {rows} rows,")


def test_a_trace_reads_every_buffer_anew_and_counts_once_for_each_replay(rig):
    rows = rig.rows(ROWS)
    kernel = with_everything(rig, logits(rig), temperature=0, top_k=0, live=rig.live(0, rows))
    for table_rows in (kernel.count_rows, kernel.bias_rows, kernel.mask_rows):
        rig.write(table_rows, np.full(rows, -1))
    (trace,) = capture(rig, [kernel])
    for count in (rows, 1, 0, rows - rows // 3):
        other = with_everything(rig, logits(rig), live=rig.live(count, rows))
        for buffer, contents in zip(kernel.reads, other.reads, strict=True):
            rig.write(buffer, rig.contents(contents))
        rig.replay(trace, [kernel])
    rig.replay(trace, [kernel])


def test_a_capture_counts_nothing(rig):
    kernel = with_everything(rig, logits(rig))
    capture(rig, [kernel])
    rig.verify_unchanged("a capture runs nothing")


def test_launches_with_no_wait_between_them_each_see_their_own_settings(rig):
    kernel = with_everything(rig, logits(rig))
    rows, step = kernel.out.shape[0], []
    outputs = [rig.output(rows, dtype="int32", name=f"output {number}") for number in range(3)]
    for number, out in enumerate(outputs):
        data = settings_of(rows, temperature=number / 2, frequency=1)
        own = {
            "settings": rig.buffer(data, tp.Purpose.INPUT, "float32"),
            "counters": integers(rig, [number] * rows, ""),
        }
        step.append(attrs.evolve(kernel, out=out, **own))
    for launch in step:  # The device has one pair of buffers, and the oracle a pair for each launch.
        rig.write(kernel.settings, rig.contents(launch.settings))
        rig.write(kernel.counters, rig.contents(launch.counters))
        rig.device.launch(attrs.evolve(kernel, out=launch.out))
    rig.verify(step)
