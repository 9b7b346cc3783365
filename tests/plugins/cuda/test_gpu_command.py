"""`benchmarks/gpu/run`, rehearsed on the emulator by a Python that has PyTorch's packages and not Tokenplane."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from benchmarks.gpu import parts
from tests.plugins.cuda import bare_machine
from tests.support.paths import ROOT
from tokenplane_conformance.running.catalogue import SUITE

# Stands in for compute-sanitizer, which needs a real card. It shows its options, and runs the command after them.
SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do echo "sanitizer option $1 $2"; shift 2; done
exec "$@"
"""
# Imports what the command's steps import, and runs a model through the suite.
WITHOUT_PYDANTIC = """
import sys
import typer

sys.modules["pydantic"] = None
import tokenplane_conformance.commands, tokenplane_conformance.running.worker, tokenplane_engine.frontends.cli.app
from benchmarks.gpu.experiments import decode, formats, machine, questions, races, speed
from tests.plugins.cuda import stand_in
from tests.support.conformance_runs import failures, run_suite
from tokenplane_conformance.running.messages import Envelope

case = "envelope/test_models.py::test_across_each_edge[llama-requests]"
report = run_suite("cuda", case, envelope=Envelope(name="small"))
print(report["counts"]["partial"] == 1, failures(report))
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """The environment variables that make the command use such a Python."""
    folder = tmp_path_factory.mktemp("machine")
    python, wheels = bare_machine.make_python(folder / "python"), bare_machine.make_wheels(folder / "wheels")
    return os.environ | {"PYTHON": str(python), "WHEELS": str(wheels), "PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def run(machine, tmp_path):
    """Runs the command, and returns the result of each step. The limits are long, so that a slow machine passes."""

    def run(*arguments, status=0, **variables):
        command = [ROOT / "benchmarks/gpu/run", "--out", tmp_path / "out", "--seconds", "20000", *arguments]
        finished = subprocess.run(command, env=machine | variables, capture_output=True, text=True)
        assert finished.returncode == status, finished.stdout + finished.stderr
        return json.loads((tmp_path / "out/gpu.json").read_text())

    return run


@pytest.fixture
def sanitizer(tmp_path):
    program = tmp_path / "compute-sanitizer"
    program.write_text(SANITIZER)
    program.chmod(0o755)
    return program


def read_log(tmp_path, name):
    with tarfile.open(tmp_path / "out/logs.tar.gz") as logs:
        return logs.extractfile(f"logs/{name}").read().decode()


def test_the_machine_does_not_have_the_project(machine, tmp_path):
    found = subprocess.run([machine["PYTHON"], "-c", "import tokenplane"], cwd=tmp_path, capture_output=True, text=True)
    assert "No module named 'tokenplane'" in found.stderr


def test_nothing_but_typer_needs_pydantic():
    """The rehearsal has pydantic, since the newest Typer brings it. A machine with an older Typer does not."""
    command = [sys.executable, "-c", WITHOUT_PYDANTIC]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.stdout == "True {}\n", finished.stderr


def test_a_short_rehearsal_checks_times_and_sanitises(run, sanitizer, tmp_path):
    steps = ["box-tests", "float16", "questions", "speed-1b", "racecheck", "memcheck-suite"]
    tests = "test_nan_fill or test_silu_in_place"
    results = run("--rehearse", "--sanitizer", sanitizer, "--steps", "|".join(steps), "-k", tests)

    assert list(results) == ["machine", "compile", *steps]
    assert results["machine"]["figures"]["ran_on"] == "emulator"
    assert results["machine"]["figures"]["packages"]["llguidance"] == "absent"
    assert "1 passed" in results["box-tests"]["output"]
    assert "tokens/s" in results["speed-1b"]["output"]
    assert "sanitizer option --tool racecheck" in read_log(tmp_path, "racecheck.log")
    assert json.loads(read_log(tmp_path, "memcheck-suite.json"))["counts"]["passed"] == 4


def test_the_envelope_parts_cover_every_file_of_the_envelope(tmp_path):
    commands = parts.Commands(tmp_path, rehearsal=False, keyword=None, sanitizer="compute-sanitizer")
    steps = [step for make_steps in parts.PARTS.values() for step in make_steps(commands)]
    named = {word for step in steps if "whole" in step.command for word in step.command if word.endswith(".py")}
    assert named == {f"envelope/{path.name}" for path in (SUITE / "envelope").glob("test_*.py")}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", parts.PARTS)
def test_a_rehearsal_of_each_part(run, sanitizer, tmp_path, part):
    results = run("--rehearse", "--sanitizer", sanitizer, "--only", part)
    commands = parts.Commands(tmp_path, rehearsal=True, keyword=None, sanitizer=None)
    assert list(results) == ["machine", "compile", *(step.name for step in parts.PARTS[part](commands))]


def test_with_no_card_it_says_why(run):
    results = run(status=3)
    assert list(results) == ["machine"]
    assert "no NVIDIA driver was found" in results["machine"]["output"] or "nvidia-smi" in results["machine"]["output"]


def test_without_the_wheels_it_says_how_to_get_them(run, tmp_path):
    output = run(status=3, WHEELS=str(tmp_path / "none"))["machine"]["output"]
    assert "No module named 'importlib_metadata'" in output
    assert "benchmarks/gpu/run wheels" in output
