import json
import os
import subprocess
import sys

import pytest

from tests.support.conformance_runs import ONE_CHIP_FEATURES
from tokenplane_cpu.native import Program


@pytest.fixture
def conform(tmp_path):
    """Runs the conformance suite, requires the native verdict for each of `features`, and gives the report."""

    def run(backend, *arguments, python=(sys.executable,), features=ONE_CHIP_FEATURES, **environment):
        report = tmp_path / "report.json"
        required = [f"--require={feature}" for feature in features]
        command = [*python, "-m", "tokenplane_engine", "conform", "--backend", backend, "--report", report, *required]
        done = subprocess.run([*command, *arguments], env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
        return json.loads(report.read_text())

    return run


@pytest.fixture
def phases(monkeypatch):
    """The number of tasks in each phase that has run."""
    counted = []

    def run(program):
        for _, tasks in program.run_and_count():
            counted.extend(tasks)

    monkeypatch.setattr(Program, "run", run)
    return counted
