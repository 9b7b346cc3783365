"""A kernel's fault spoils its whole process, so the suite must go on in a new one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TEST = "kernels/test_elementwise.py::test_an_activation_over_its_curve"


@pytest.mark.usefixtures("plug")  # For the shared cache of compiled kernels.
def test_one_faulting_kernel_fails_only_its_own_test(tmp_path):
    command = [sys.executable, "-m", "tokenplane_engine", "conform", TEST, "--report", tmp_path / "report.json"]
    command += ["--backend", f"{HERE / 'faulting_backend.py'}:FaultsInGelu", "--stand-in", HERE / "stand_in.py"]
    run = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert run.returncode == 1, run.stdout + run.stderr

    report = json.loads((tmp_path / "report.json").read_text())
    tests = {test["id"].removeprefix(TEST): test for test in report["tests"] if test["id"].startswith(TEST)}
    assert [(name, test["status"]) for name, test in tests.items()] == [
        ("[silu]", "passed"),
        ("[gelu]", "failed"),
        ("[gelu_tanh]", "passed"),
        ("[relu]", "passed"),
        ("[relu2]", "passed"),
        ("[sigmoid]", "passed"),
    ]
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in tests["[gelu]"]["message"]
