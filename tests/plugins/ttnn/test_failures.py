"""A chip that hangs, and a kernel that does not compile."""

import os
import subprocess
import sys

import pytest

import tokenplane as tp
from tests.support.paths import ROOT
from tokenplane_ttnn import sdk

TIMEOUT = "TT_METAL_OPERATION_TIMEOUT_SECONDS"


@pytest.mark.parametrize(
    ("variables", "expected"), [({}, "300"), ({TIMEOUT: "0"}, "0"), ({"TT_METAL_SIMULATOR": "libttsim.so"}, None)]
)
def test_hangs_are_timed_unless_the_user_says_otherwise(ttnn, monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(variables))
    assert type(sdk.ttnn)().bfloat16 == ttnn.bfloat16
    assert os.environ.get(TIMEOUT) == expected


@pytest.mark.parametrize(
    "words",
    [
        "TIMEOUT: device timeout, potential hang detected, the device is unrecoverable",
        "TIMEOUT: device timeout in fetch queue wait, potential hang detected",
        "Fabric Router Sync: Timeout after 10000 ms on Device 0",
        "Device 0: Timeout (10000 ms) waiting for physical cores to finish: (x=1,y=1).",
    ],
)
def test_each_of_tt_metals_timeouts_loses_the_device(ttnn, device, monkeypatch, words):
    """The mock never waits, so it cannot hang. These are the messages in tt-metal's library."""

    def hang(device):
        raise RuntimeError(f"TT_THROW @ file.cpp:1: tt::exception\ninfo:\n{words}\nbacktrace:\n --- frame")

    with monkeypatch.context() as patch:
        patch.setattr(sdk.ttnn, "synchronize_device", hang)
        with pytest.raises(tp.DeviceLostError, match="reset it with tt-smi -r"):
            device.wait()
    with pytest.raises(tp.DeviceLostError):
        device.allocate(tp.BufferSpec(shape=(32, 32), dtype="bfloat16", purpose=tp.Purpose.ACTIVATION))


BREAKS_THE_COMPILER = """
import os, pathlib, sys
from tests.plugins.ttnn.shadow import library, mock_device
import tokenplane as tp

mock_device.BUILD = pathlib.Path(sys.argv[1])
library.install("wormhole")
compiler = pathlib.Path(os.environ["TT_METAL_RUNTIME_ROOT"], "runtime/sfpi/compiler/bin/riscv-tt-elf-g++")
with tp.open_device("ttnn", fallback=False) as device:
    x = device.allocate(tp.BufferSpec(shape=(32, 32), dtype="bfloat16", purpose=tp.Purpose.ACTIVATION))
    device.write(x, [[1.0] * 32] * 32)
    compiler.write_text("#!/bin/sh\\necho 'note: info: TIMEOUT'; echo 'k.cpp:3: error: no such builtin'; exit 1")
    try:
        device.launch(tp.kernels.Add(x=x, y=x, out=x))
    except tp.PluginError as error:
        print("PluginError:", error)
    compiler.write_text(mock_device.COMPILER)
    device.launch(tp.kernels.Add(x=x, y=x, out=x))
    print("sum:", device.read(x)[0, 0])
"""


def test_a_failed_compile_names_its_cause_and_leaves_the_device_usable(tmp_path):
    """In a process of its own, whose mock has compiled nothing yet."""
    output = subprocess.check_output([sys.executable, "-c", BREAKS_THE_COMPILER, tmp_path], cwd=ROOT, text=True)
    (error,) = (line for line in output.splitlines() if line.startswith("PluginError:"))
    assert "could not compile its kernels for" in error
    assert ": k.cpp:3: error: no such builtin. Check that Tenstorrent's sfpi 7.89.0 is installed" in error
    assert "sum: 2" in output
