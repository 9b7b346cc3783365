"""`LogProbabilities`: the log-softmax at a row's token, and at its largest columns."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.invariance import expect_same_bits, run_natively
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.sampling import log_probabilities, mixed_cuts, random_edits, sample
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.sampling


def logits(rig, rows, width):
    return rig.normal(rig.rows(rows), width, scale=2.5)


@pytest.mark.essential
def test_a_real_vocabulary(rig):
    rig.run(log_probabilities(rig, logits(rig, 3, 49_152), 20, wanted=[20, 0, 5]))


@pytest.mark.parametrize(("width", "k"), [(1, 0), (1, 1), (7, 7), (64, 0), (160, 64), (1001, 5), (300, 257)])
def test_awkward_shapes(rig, width, k):
    rig.run(log_probabilities(rig, logits(rig, 3, width), k, tokens=[0, width - 1, width // 2]))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
def test_dtypes_of_the_logits(rig, dtype):
    rig.run(log_probabilities(rig, rig.buffer(logits(rig, 3, 200), dtype=dtype, name="x"), 5))


def test_each_row_wants_its_own_number_of_columns_or_is_skipped(rig):
    rig.run(log_probabilities(rig, logits(rig, 8, 200), 6, wanted=[1, -1, 6, 0, 3]))


def test_the_token_is_listed_again_if_it_is_among_the_largest(rig):
    x = logits(rig, 3, 200)
    rig.run(log_probabilities(rig, x, 4, tokens=x.argmax(axis=1)))


@pytest.mark.parametrize("width", [40, 4099])
def test_ties_are_listed_by_column(rig, width):
    rows = [np.full(width, -1.5), np.round(rig.normal(width)), np.where(np.arange(width) % 2, 0.0, -0.0)]
    rig.run(log_probabilities(rig, np.array(rows[: rig.rows(3)]), 20))


def test_logits_far_from_zero_and_probabilities_that_underflow(rig):
    x = logits(rig, 5, 200)
    x[0::5] *= 100
    x[1::5] += 200
    x[2::5] -= 200
    x[3::5] *= rig.precision.largest / 32
    x[4::5] = -rig.precision.largest * 0.99
    rig.run(log_probabilities(rig, x, 8, tokens=x.argmin(axis=1)))


def test_a_token_that_is_no_column_gives_minus_one(rig):
    tokens = [-1, 70, 69, -(2**31), 2**31 - 1, 2**16 + 3]
    rig.run(log_probabilities(rig, logits(rig, 12, 70), 3, tokens=tokens, wanted=[3] * 6 + [0] * 6))


@pytest.mark.parametrize("width", [7, 1001])
def test_a_row_that_is_not_finite_gives_minus_one(rig, width):
    x = logits(rig, 10, width)
    spoiled = [(column, value) for column in (0, width // 2, -1) for value in (np.nan, np.inf, -np.inf)]
    for row, (column, value) in zip(x, spoiled, strict=False):
        row[column] = value
    rig.run(log_probabilities(rig, x, 3, tokens=1, wanted=[3, 0]))


def test_a_trace_after_a_draw_is_right_beside_padding_and_knows_nothing_of_the_edits(rig):
    rows, width = rig.rows(8), 200
    live = rig.live(0, rows)
    draw = sample(rig, logits(rig, rows, width), live=live, **random_edits(rig, rows, width), **mixed_cuts(width))
    scores = log_probabilities(rig, draw.x, 5, tokens=draw.out, wanted=-1, live=live)
    (trace,) = capture(rig, [draw, scores])
    for count in (rows, 0, 1, rows - rows // 3):
        x = logits(rig, rows, width)
        x[2::8], x[count:] = np.inf, np.nan
        rig.write(draw.x, x)
        rig.write(live, [count])
        rig.write(scores.wanted, rig.rng.integers(0, 6, rows))
        rig.replay(trace, [draw, scores])


def test_a_row_has_the_same_bits_in_batches_of_any_size(rig):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    row = logits(rig, 1, 5003)
    (expected,) = run_natively(rig, log_probabilities(rig, row, 4, tokens=7))
    for rows in map(rig.rows, (2, 5, 33)):
        x, place = logits(rig, rows, row.shape[1]), rig.rng.integers(rows)
        (x[place],) = row
        found = run_natively(rig, log_probabilities(rig, x, 9, tokens=7))
        expect_same_bits(expected, found[place, : len(expected)], f"the row, among {rows},")
