"""The oracle of `Sample` accepts a neighbour only where rounding could give it. Expected columns are by hand."""

from contextlib import closing

import numpy as np
import pytest

from tests.conformance_selftest.backends import samplers
from tests.support.conformance_runs import SMALL, WHOLE, all_cases, failures, run_suite
from tokenplane import kernels
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.sampling import LARGEST_U, integers, keys_for, sample
from tokenplane_conformance.oracle.drawing import uniforms
from tokenplane_conformance.rules import RuleBroken

SHARES = np.log([0.2, 0.4, 0.1, 0.3])  # By rank, the columns 1, 3, 0 and 2 end at 0.4, 0.7, 0.9 and 1.


@pytest.fixture
def rig():
    with closing(Claim("reference", {})) as claim:
        yield Rig(claim, [0])


def right_columns(rig, x, **arguments):
    kernel = sample(rig, np.array([x]), **arguments)
    expected = rig.expected(kernel)[kernel.out]
    return sorted(expected.choices.get(0, expected.value))


def test_u_follows_the_published_outputs_of_splitmix64():
    """These are the first outputs for the seed 1234567."""
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    found = uniforms(np.int32([[1234567, 0]] * 3), np.int32([1, 2, 3]))
    assert found.tolist() == [(output >> 32) / 2**32 for output in outputs]


def test_keys_can_be_chosen_for_any_draw(rig):
    draws, counters = np.array([0, 0.25, LARGEST_U]), np.array([2**31 - 1, 0, 77])
    assert uniforms(keys_for(rig, draws, counters), counters).tolist() == draws.tolist()


@pytest.mark.parametrize(
    ("arguments", "columns"),
    [
        ({"draws": 0}, [1]),
        ({"draws": 0.69999}, [3]),
        ({"draws": 0.7}, [0, 3]),
        ({"draws": 0.70001}, [0]),
        ({"draws": LARGEST_U}, [2]),
        ({"draws": LARGEST_U, "temperature": 0}, [1]),
        ({"draws": LARGEST_U, "temperature": 1e-3}, [1]),
        ({"draws": LARGEST_U, "top_k": 2}, [3]),
        ({"draws": 0.99, "top_p": 0.69999}, [3]),
        ({"draws": 0.99, "top_p": 0.7}, [0, 3]),
        ({"draws": 0.3, "top_p": 0.7}, [1]),
        ({"draws": 0.99, "top_p": 0.70001}, [0]),
        ({"draws": 0.99, "top_p": 0.75, "top_k": 3}, [3]),
        ({"draws": 0.99, "min_p": 0.49999}, [0]),
        ({"draws": 0.99, "min_p": 0.5}, [0, 3]),
        ({"draws": 0.99, "min_p": 0.50001}, [3]),
        ({"draws": 0.6, "allowed": np.array([[True, False, True, True]])}, [0]),
    ],
    ids=str,
)
def test_only_a_draw_at_a_boundary_has_two_right_columns(rig, arguments, columns):
    assert right_columns(rig, SHARES, **arguments) == columns


@pytest.mark.parametrize(
    ("x", "counts", "repetition", "columns"),
    [
        ([3, 1], [1, 0], 3, [0, 1]),  # Three times the reciprocal of 3 need not be 1.
        ([3, 1.00001], [1, 0], 3, [1]),
        ([2, 1], [1, 0], 2, [0]),
        ([1, 2], [0, 1], 2, [0]),
        ([0.1, 5, 5], [0, 1, 1], 3, [1]),  # Whatever the rounding is, it is the same for both.
    ],
)
def test_two_columns_may_swap_only_if_an_edit_rounds_them_apart(rig, x, counts, repetition, columns):
    assert right_columns(rig, x, counts=np.array([counts]), repetition=repetition, temperature=0) == columns


def test_a_flat_distribution_over_a_real_vocabulary_leaves_under_a_five_thousandth_in_doubt(rig):
    columns = right_columns(rig, np.zeros(2**17), draws=0.5)
    assert columns[0] < 2**16 <= columns[-1]
    assert len(columns) < 2**17 / 5000


def test_a_running_sum_of_equal_weights_may_drift_as_it_does_in_float32(rig):
    x = np.append(0, np.full(2**16, -1.0))
    sums = np.cumsum(np.exp(x), dtype=np.float32)
    drifted = np.searchsorted(sums, sums[-1] / 2)
    assert abs(drifted - 2**15) > 4
    assert drifted in right_columns(rig, x, draws=0.5)


@pytest.mark.parametrize(("drawn", "counted"), [(0, 0), (3, 3), (0, 3), (1, 1)])
def test_the_counts_must_follow_the_column_that_the_device_chose(rig, drawn, counted):
    kernel = sample(rig, SHARES[None], draws=0.7, counts=np.zeros((1, 4)))
    rig.device.write(kernel.out, [drawn])
    rig.device.write(kernel.counts, [2 * (np.arange(4) == counted)], start=int(rig.contents(kernel.count_rows)[0]))
    if drawn == counted != 1:
        rig.verify([kernel])
        assert rig.contents(kernel.out) == drawn
        return
    with pytest.raises(RuleBroken, match=r"row 0: .*u=0\.(7|69+).*\[3 0\]" if drawn == 1 else "2 more in counts"):
        rig.verify([kernel])


def test_a_draw_that_is_overwritten_before_it_is_read_leaves_only_its_own_effects_in_doubt(rig):
    first = sample(rig, np.array([SHARES] * 2), draws=[0.7, 0.1], counts=np.zeros((2, 4)))
    tokens = rig.indices([2, 2], range(4))
    feed = kernels.Scatter(out=tokens, updates=integers(rig, [[0, 0], [1, 1]], "updates"), source=first.out)
    step = [first, feed, kernels.Argmax(x=first.x, out=first.out)]
    for kernel in step:
        rig.device.launch(kernel)
    rig.device.write(tokens, [3], start=1)
    with pytest.raises(RuleBroken, match=r"at \[1\] is 3, expected 1 .* 1 of 2 elements"):
        rig.verify(step)


@pytest.mark.parametrize("backend", [samplers.Float32Sampler, samplers.FixedPointSampler])
@pytest.mark.parametrize(
    ("envelope", "seed"),
    [(SMALL, 0), pytest.param(WHOLE, 1, marks=pytest.mark.slow)],
    ids=["small", "whole"],
)
def test_honest_arithmetic_passes(backend, envelope, seed):
    tests = [case.id for case in all_cases() if "test_sample.py" in case.id or "[Sample" in case.id]
    report = run_suite(backend, *tests, envelope=envelope, seed=seed)
    assert failures(report) == {}
    assert report["counts"]["passed"]
