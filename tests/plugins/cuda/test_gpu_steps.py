"""How the GPU command bounds its steps and parts, and reports them. The steps here are plain Python commands."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest

from benchmarks.gpu import parts, steps
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.steps import Step, run_step

HANGS = "import time; time.sleep(3600)"


def python(name, code, seconds=600):
    return Step(name, [sys.executable, "-c", code], seconds)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command over the given parts, and returns its exit status and the result of each step."""

    def run(given, *arguments):
        monkeypatch.setattr(parts, "preparation", lambda _: [python("machine", ""), python("compile", "")])
        monkeypatch.setattr(parts, "PARTS", {name: lambda _, made=made: made for name, made in given.items()})
        status = main(["--out", str(tmp_path), *arguments])
        return status, json.loads((tmp_path / "gpu.json").read_text())

    return run


def statuses(results):
    return {name: result["status"] for name, result in results.items() if name not in ("machine", "compile")}


def test_a_part_ends_within_9_minutes_and_its_steps_fit_in_it(tmp_path):
    assert parts.PART_SECONDS + steps.GRACE_SECONDS + 10 < 9 * 60
    commands = parts.Commands(tmp_path, rehearsal=False, keyword=None, sanitizer="compute-sanitizer")
    for make_steps in parts.PARTS.values():
        assert sum(step.seconds for step in make_steps(commands)) < parts.PART_SECONDS


def test_a_failed_step_is_logged_and_fails_the_command_and_the_rest_still_run(run, tmp_path):
    status, results = run({"part": [python("bad", "print('its output'); exit(7)"), python("good", "")]})
    assert (status, statuses(results)) == (1, {"bad": "failed", "good": "passed"})
    assert results["bad"]["exit_code"] == 7
    assert "## bad: failed\n\n```\nits output" in (tmp_path / "gpu.md").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpu.json", "gpu.md", "logs.tar.gz"]
    with tarfile.open(tmp_path / "logs.tar.gz") as logs:
        assert logs.extractfile("logs/bad.log").read() == b"its output\n"


def test_the_report_is_written_before_the_next_step_starts(run, tmp_path):
    looks = f"assert 'first' in open({str(tmp_path / 'gpu.json')!r}).read()"
    assert run({"part": [python("first", ""), python("second", looks)]})[0] == 0


def test_a_step_that_hangs_is_stopped_and_the_rest_still_run(run):
    status, results = run({"part": [python("hangs", HANGS, seconds=0.1), python("good", "")]})
    assert (status, statuses(results)) == (1, {"hangs": "timed out", "good": "passed"})


def test_a_part_whose_time_is_used_up_runs_no_more_and_the_next_has_its_own(run, monkeypatch):
    now = [0]

    def takes_the_whole_part(step, *arguments):
        result = run_step(step, *arguments)
        now[0] += parts.PART_SECONDS * (step.name == "slow")
        return result

    monkeypatch.setattr("benchmarks.gpu.__main__.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr("benchmarks.gpu.__main__.run_step", takes_the_whole_part)
    status, results = run({"one": [python("slow", ""), python("late", "")], "two": [python("next", "")]})
    assert (status, statuses(results)) == (1, {"slow": "passed", "late": "not run", "next": "passed"})


@pytest.mark.parametrize(("handler", "output"), [("lambda *_: exit('reported')", "reported"), ("signal.SIG_IGN", "")])
def test_a_step_is_interrupted_so_that_it_can_report_and_then_killed(tmp_path, monkeypatch, handler, output):
    ready, wait, processes = tmp_path / "ready", subprocess.Popen.wait, []
    os.mkfifo(ready)

    def runs_out_once_it_is_ready(process, timeout=None):
        if not processes:
            processes.append(process)
            ready.read_text()
            raise subprocess.TimeoutExpired("step", timeout)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", runs_out_once_it_is_ready)
    monkeypatch.setattr(steps, "GRACE_SECONDS", 600 if output else 0)
    code = f"import signal; signal.signal(signal.SIGINT, {handler}); open({str(ready)!r}, 'w').close(); {HANGS}"
    result = run_step(python("step", code), 600, tmp_path, os.environ)
    assert (result.status, result.output) == ("timed out", output)
    assert processes[0].wait() == (1 if output else -signal.SIGKILL)


def test_a_missing_program_is_named(run):
    status, results = run({"part": [Step("memcheck", ["no-such-sanitizer"], 600)]})
    assert status == 1
    assert "no-such-sanitizer cannot be started" in results["memcheck"]["output"]


def test_parts_and_steps_can_be_chosen(run):
    given = {"one": [python("a", "")], "two": [python("b", ""), python("c", "")]}
    status, results = run(given, "--only", "two", "--steps", "a|c")
    assert (status, statuses(results)) == (0, {"c": "passed"})


def test_a_choice_of_no_step_is_refused(tmp_path, capsys):
    assert main(["--out", str(tmp_path), "--only", "speed", "--steps", "memcheck"]) == 2
    assert "no step of speed matches --steps memcheck" in capsys.readouterr().err


@pytest.mark.parametrize("option", [("--seconds", "0"), ("--seconds", "nan"), ("--steps", "("), ("--out", __file__)])
def test_a_bad_option_is_refused_by_name(tmp_path, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["--out", str(tmp_path), *option])
    assert option[0] in capsys.readouterr().err.splitlines()[-1]
