"""`tokenplane conform`, as a vendor's CI would call it."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from tests.conformance_selftest.backends.unruly import SpoiledByAnAdd
from tests.support.conformance_runs import all_cases, failures, run_suite
from tests.support.paths import ROOT

BACKENDS = "tests.conformance_selftest.backends"
BAD_EPS = f"{BACKENDS}.broken_dense:has_a_fixed_eps"
EPS = "kernels/test_norm.py::test_eps_is_added_to_the_mean_square"
ADD, MULTIPLY = (f"kernels/test_elementwise.py::test_binary[{name}-3-7]" for name in ("add", "multiply"))


def statuses(report):
    return [test["status"] for test in report["tests"] if test["status"] != "not_run"]


def run_with_every_report(conform, folder, *words):
    """Run the suite on the reference, and check what the reports of any run hold."""
    (folder / "conftest.py").write_text("raise SystemExit('the folder must not matter')")
    done = conform("reference", "--html", "out/page.html", "--junit", "out/junit.xml", "--envelope", "small", *words)
    report, counts = done.report, done.report["counts"]
    assert done.status == 0, done.output
    assert (report["format_version"], report["backend"], report["ran_on"]) == (2, "reference", "hardware")
    assert list(counts) == ["passed", "failed", "unsupported", "fell_back", "partial", "not_run"]
    ran = counts["passed"] + counts["unsupported"] + counts["partial"]
    assert ran + counts["not_run"] == len(all_cases())
    assert report["versions"]["sdk"].startswith("NumPy")
    assert report["versions"]["plugin"].startswith("tokenplane-reference")
    assert "float32 activations, float32 accumulation" in done.output
    junit = ElementTree.parse(folder / "out/junit.xml").find("testsuite")
    assert int(junit.get("tests")) == ran
    assert int(junit.get("skipped")) == counts["unsupported"] + counts["partial"]
    page = (folder / "out/page.html").read_text(encoding="utf-8")
    assert page.count('<a class="cell ') == len(all_cases()) + len(report["envelope"]["dimensions"])
    assert not any(outside in page for outside in ("http:", "https:", "src="))
    return report


@pytest.mark.slow
def test_a_whole_run_writes_every_report(conform, tmp_path):
    report = run_with_every_report(conform, tmp_path, "--require", "dense,tree")
    assert (report["verdict"], report["counts"]["not_run"]) == ("native", 0)


def test_a_failure_gives_the_rule_the_worst_element_and_a_command_that_repeats_it(conform, command):
    done = conform(BAD_EPS, EPS, "--seed", 7, "--backend-option", "l2_bytes=64")
    assert (done.status, done.report["verdict"]) == (1, "failed")
    test = next(test for test in done.report["tests"] if test["status"] == "failed")
    assert test["message"].startswith("rule: RmsNorm gives out = x / sqrt(mean(x ** 2) + eps)")
    assert "worst element: out (float32[4, 64]) at [" in test["message"]
    assert f"reproduce: {test['reproduce']}" in done.output
    again = command(*shlex.split(test["reproduce"])[1:])
    assert again.status == 1
    assert test["message"] in again.output
    assert "1 failed" in again.output


@pytest.mark.parametrize(
    ("backend", "cause", "found"),
    [("CrashesInAdd", "crash", "Segmentation fault"), ("HangsInAdd", "hang", "no answer in 8 s")],
)
def test_a_crash_or_a_hang_fails_one_test_and_the_run_goes_on(conform, backend, cause, found):
    done = conform(f"{BACKENDS}.unruly:{backend}", ADD, MULTIPLY, "--timeout", 8)
    assert (done.status, statuses(done.report)) == (1, ["failed", "passed"])
    (test,) = (test for test in done.report["tests"] if test["id"] == ADD)
    assert test["cause"] == cause
    assert found in test["message"]
    assert "in compute" in test["message"]


def test_a_lost_device_fails_one_test_and_the_next_has_a_new_process(conform):
    done = conform(f"{BACKENDS}.unruly:LostUntilTheProcessEnds", ADD, MULTIPLY)
    assert (done.status, statuses(done.report)) == (1, ["failed", "passed"])
    assert [test["cause"] for test in done.report["tests"] if test["id"] == ADD] == ["lost"]


def test_a_crash_in_the_envelope_is_reported_with_its_size(conform):
    done = conform(f"{BACKENDS}.unruly:CrashesPast256Rows", "envelope/test_kernels.py::test_across_each_edge[Add-rows]")
    (test,) = (test for test in done.report["tests"] if test["status"] == "failed")
    assert re.search(r"trying Add with rows=257, width=64\s+Fatal Python error", test["message"]), test["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options", "most"),
    [("CountsItsProcesses", [], 2), ("CountsItsProcesses", ["--one-worker"], 1), ("AllowsOneClaim", [], 1)],
)
def test_a_second_worker_shares_the_envelope_where_it_can(conform, tmp_path, backend, options, most):
    done = conform(f"{BACKENDS}.unruly:{backend}", "envelope/test_search.py", *options)
    assert (done.status, set(statuses(done.report))) == (0, {"passed"}), done.output
    assert len(statuses(done.report)) == sum("test_search" in case.id for case in all_cases())
    assert 1 <= len(list(tmp_path.glob("process *"))) <= most


def test_stopping_at_the_first_failure_ends_the_second_worker(conform, tmp_path):
    done = conform(f"{BACKENDS}.unruly:WrongInLookups", "envelope/test_kernels.py", "-x")
    assert (done.status, statuses(done.report)) == (1, ["failed"])
    assert "Traceback" not in done.output


def test_ctrl_c_ends_the_worker_and_keeps_the_report(tmp_path):
    words = [
        "conform",
        "--backend",
        f"{BACKENDS}.unruly:HangsInAdd",
        "--report",
        "report.json",
        "kernels/test_elementwise.py",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "tokenplane_engine", *words],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        marker = tmp_path / "hanging"
        while process.poll() is None and not (marker.exists() and marker.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (process.returncode, report["verdict"], set(statuses(report))) == (130, None, {"passed"})
    with pytest.raises(ProcessLookupError):
        os.kill(int(marker.read_text()), 0)


def test_a_failure_that_needs_the_tests_before_it_says_so():
    assert "run the tests before it too" in failures(run_suite(SpoiledByAnAdd, ADD, MULTIPLY))[MULTIPLY]


def test_known_failures_change_the_exit_but_never_the_verdict(conform, tmp_path):
    lines = ["# ticket 12", "", f"{EPS}  # eps is fixed", ADD, "kernels/test_gone.py"]
    (tmp_path / "known.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    done = conform(BAD_EPS, EPS, ADD, "--known-failures", "known.txt")
    assert (done.status, done.report["verdict"]) == (0, "failed")
    assert done.report["counts"]["failed"] == done.report["known_failures"] > 0
    assert f"{ADD} no longer fails" in done.output
    assert "kernels/test_gone.py names no test" in done.output
    assert conform(BAD_EPS, EPS, "--known-failures", "known.txt", "--require", "dense=fallback").status == 4


def test_a_part_of_the_suite_writes_every_report_and_earns_no_verdict_for_the_rest(conform, tmp_path):
    report = run_with_every_report(conform, tmp_path, "-m", "tree", "--require", "tree")
    assert (report["verdict"], report["features"]["tree"]["verdict"]) == (None, "native")
    assert report["counts"]["not_run"] == sum(case.feature != "tree" for case in all_cases())


def test_falling_back_does_not_meet_a_requirement_to_be_native(conform):
    done = conform("tests.support.sound_backends:Idle", "-m", "tree", "--require", "tree", "--envelope", "small")
    # Those of batch invariance are unsupported, since it does not declare that.
    assert (done.status, set(statuses(done.report))) == (4, {"fell_back", "unsupported"})
    assert "tree is required to be native, and is fallback" in done.output


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ([f"{BACKENDS}.unruly:NeedsADriver"], 3, "no driver: install it"),
        pytest.param(["reference:1"], 3, "it has 1 devices", marks=pytest.mark.slow),
        ([f"{BACKENDS}.unruly:FailsToOpen"], 1, "the firmware is too old"),
        (["reference", "-k", "no_such_test"], 5, "deselected"),
        pytest.param(["reference", "kernels/test_invariance.py"], 5, "unsupported", marks=pytest.mark.slow),
        (["acme"], 2, "'acme' is not installed"),
        pytest.param(["reference", "--backend-option", "speed=9"], 2, "no option 'speed'", marks=pytest.mark.slow),
        pytest.param(
            ["reference", "kernels/test_gone.py"], 2, "no test is named kernels/test_gone.py", marks=pytest.mark.slow
        ),
        pytest.param(["reference", "--no-such-option"], 2, "--no-such-option", marks=pytest.mark.slow),
        (["reference", "--require", "int3"], 2, "--require takes"),
        (["reference", "--timeout", "0"], 2, "--timeout must be"),
        (["reference", "--envelope", "huge"], 2, "--envelope is whole or small"),
        (["reference", "--dimension-seconds", "0"], 2, "--dimension-seconds must be"),
        (["reference", "--html", "."], 2, "cannot be written"),
    ],
)
def test_each_way_of_running_nothing_has_its_exit(conform, tmp_path, words, status, said):
    (tmp_path / "report.json").write_text('{"verdict": "earlier"}')
    done = conform(*words)
    assert done.status == status
    assert said in done.output
    assert "Traceback" not in done.output
    assert done.report["verdict"] == {1: "failed", 2: "earlier"}.get(status)


def test_a_stand_in_is_used_only_where_there_is_no_device(conform, tmp_path):
    (tmp_path / "stand_in.py").write_text("import os\nos.environ['ACME_EMULATOR'] = '1'\nopen('used', 'w').close()")
    assert conform("reference", ADD, "--stand-in", "stand_in.py").status == 0
    assert not (tmp_path / "used").exists()
    done = conform(f"{BACKENDS}.unruly:NeedsADriver", ADD, "--stand-in", "stand_in.py", "--in-process")
    assert (done.status, done.report["ran_on"], statuses(done.report)) == (0, "mock", ["passed"])


def test_ids_are_unique_and_the_same_under_plain_pytest(command, tmp_path):
    listed = command("conform", "--list").output.split()
    assert len(set(listed)) == len(listed) == len(all_cases())
    words = ["--pyargs", "tokenplane_conformance", "--conform-backend", BAD_EPS, "--conform-backend", "reference"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *words, "-k", "test_eps_is_added_to_the_mean and 1.0"],
        cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True,
    )  # fmt: skip
    assert "1 failed, 1 passed" in done.stdout
    assert f"--backend {BAD_EPS} '{EPS}[1.0]'" in done.stdout
    assert f"{EPS}[1.0]" in listed


def test_the_help_does_not_import_the_suite():
    script = "import sys; from tokenplane_engine.frontends.cli.app import build_app; build_app(''); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tokenplane_conformance.commands" in modules
    assert not {"pytest", "torch", "tokenplane_conformance.running.conform"} & set(modules)
