"""The conformance suite's whole envelope, on the emulated card. `make test` runs only the small one."""

import math

import pytest

from tests.support.conformance_runs import all_cases, failures, run_suite
from tokenplane_conformance.running.catalogue import SUITE
from tokenplane_conformance.running.messages import Envelope

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

DIMENSION_SECONDS = 40
"""Most dimensions need a second or two. With this for the others, all the files take about 10 minutes."""
LIMITS = {"head_size": 576, "k": 1024, "taps": 16, "key_size": 256, "state_size": 256}
"""As docs/cuda.md states them. Nothing else may be declined."""
FILES = sorted(path.name for path in (SUITE / "envelope").glob("test_*.py"))


def dimensions_run(report):
    return [entry for entry in report["envelope"]["dimensions"] if entry["status"] != "not_run"]


@pytest.mark.parametrize("file", FILES)
def test_nothing_fails_and_only_sizes_past_a_stated_limit_are_declined(gpu, file):
    report = run_suite("cuda", f"envelope/{file}", envelope=Envelope(seconds=DIMENSION_SECONDS))
    assert failures(report) == {}
    assert report["counts"]["passed"] + report["counts"]["partial"] > 0
    for entry in dimensions_run(report):
        limit = LIMITS.get(entry["dimension"], math.inf)
        assert entry["proven"] > 0, entry
        assert all(size > limit for size in entry["declined"]), entry


def test_each_offset_is_proven_past_32_bits(gpu):
    """But for the products', which read all 8 GiB of a weight. test_far_offsets.py runs their last block."""
    offsets = [case for case in all_cases() if case.parameters.get("dimension") == "offset"]
    ids = [case.id for case in offsets if not case.parameters["subject"].startswith("Linear")]
    report = run_suite("cuda", *ids, envelope=Envelope(seconds=math.inf))
    assert failures(report) == {}
    assert {(entry["status"], entry["proven"]) for entry in dimensions_run(report)} == {("passed", 2**32)}
