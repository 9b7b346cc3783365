"""The suite runs on every installed backend, where falling back is no failure. Ours must also be native."""

import pytest

from tests.support.conformance_runs import all_cases, run_suite
from tokenplane_conformance.running.catalogue import FEATURES


@pytest.mark.parametrize(
    ("backend", "features"),
    [
        ("reference", FEATURES),
        ("cpu", FEATURES),
        ("torch", {"dense", "lora", "tree"}),
    ],
)
def test_the_essential_tests_pass_with_no_fallback(backend, features):
    report = run_suite(backend, *(case.id for case in all_cases() if case.essential and case.feature in features))
    assert {test["status"] for test in report["tests"]} == {"passed", "not_run"}


@pytest.mark.slow
def test_the_reference_is_right_in_the_whole_envelope():
    report = run_suite("reference", "envelope")
    assert (report["counts"]["failed"], report["counts"]["fell_back"]) == (0, 0)
    assert report["counts"]["passed"]
