"""Verdicts, the page and the known-failures file."""

import pytest

from tokenplane import InvalidInputError
from tokenplane_conformance.reporting.page import render_page
from tokenplane_conformance.reporting.report import build_report, verdict
from tokenplane_conformance.running.known_failures import read_known_failures
from tokenplane_conformance.running.messages import Case, Opening, Outcome, Target

IDS = ["kernels/test_norm.py::test_whole_rows[1-1]", "l2"]


@pytest.mark.parametrize(
    ("essential", "other", "expected"),
    [
        ("passed", "fell_back", "native"),
        ("passed", "unsupported", "native"),
        ("fell_back", "passed", "fallback"),
        ("unsupported", "passed", "fallback"),
        ("passed", "not_run", None),
        ("not_run", "failed", "failed"),
    ],
)
def test_verdicts(essential, other, expected):
    assert verdict([{"status": essential, "essential": True}, {"status": other, "essential": False}]) == expected


def test_a_failure_in_any_feature_set_fails_the_report_and_is_escaped_in_the_page():
    cases = [
        Case(id=f"kernels/test_x.py::{feature}", function="", parameters={}, feature=feature, essential=True)
        for feature in ("dense", "int4")
    ]
    outcomes = {cases[0].id: Outcome(status="passed"), cases[1].id: Outcome(status="failed", message="<module>")}
    report = build_report(Target(backend="acme"), Opening(state="usable"), cases, outcomes, lambda case: True)
    assert (report["features"]["dense"]["verdict"], report["verdict"]) == ("native", "failed")
    assert "&lt;module&gt;" in render_page(report)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_known_failures_as_editors_save_them(tmp_path, encoding, ending):
    path = tmp_path / "known.txt"
    path.write_bytes(ending.join([f"{IDS[0]}\t# déjà vu", "", "  # a comment", f"  '{IDS[1]}' "]).encode(encoding))
    assert read_known_failures(path) == IDS


def test_a_bad_known_failures_file_is_refused_with_its_line(tmp_path):
    path = tmp_path / "known.txt"
    with pytest.raises(InvalidInputError, match="cannot be read"):
        read_known_failures(path)
    path.write_text(f"{IDS[0]}\n{IDS[1]}, traces\n")
    with pytest.raises(InvalidInputError, match="line 2: 'l2, traces' is not a test's id"):
        read_known_failures(path)
