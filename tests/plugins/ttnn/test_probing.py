"""Each thing that can be missing is named, with its remedy."""

import re
import subprocess
import sys
import types

import pytest

import tokenplane as tp
from tests.plugins.ttnn.package import find_ttnn_package
from tokenplane_ttnn import probing, sdk


def install_compiler(folder, script):
    program = folder / "compiler/bin/riscv-tt-elf-g++"
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)


def banner(release):
    return f"echo 'riscv-tt-elf-g++ (tenstorrent/sfpi:{release}[1050]) 15.1.0'"


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A machine with ttnn, its compiler and two cards."""
    for name in ("TT_METAL_MOCK_CLUSTER_DESC_PATH", "TT_METAL_RUNTIME_ROOT", "TT_METAL_SIMULATOR"):
        monkeypatch.delenv(name, raising=False)
    for folder in ("dev/0", "dev/1", "dev/by-id"):
        (tmp_path / folder).mkdir(parents=True)
    install_compiler(tmp_path / "sfpi", banner("7.89.0"))
    monkeypatch.setattr(probing, "DEVICE_NODES", tmp_path / "dev")
    monkeypatch.setattr(probing, "SYSTEM_COMPILER", tmp_path / "sfpi")
    return monkeypatch


def refusal():
    with pytest.raises(tp.PluginError, match="backend ttnn is unavailable") as caught:
        tp.open_device("ttnn")
    return str(caught.value)


def test_cards_are_counted_by_their_device_nodes(host):
    assert tp.inspect_backend("ttnn").devices == 2
    assert probing.ran_on() == "hardware"


def test_no_card(host, tmp_path):
    host.setattr(probing, "DEVICE_NODES", tmp_path / "absent")
    assert "no card" in refusal()
    assert "tt-kmd" in refusal()


def test_no_kernel_compiler(host, tmp_path):
    host.setattr(probing, "SYSTEM_COMPILER", tmp_path / "absent")
    assert "install Tenstorrent's sfpi 7.89.0" in refusal()


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (banner("7.87.0"), "is sfpi 7.87.0, and ttnn 0.81.1 needs another"),
        ("echo 'g++ (GCC) 15.1.0'", "does not say which release"),
        ("exit 127", "does not run .*127"),
    ],
)
def test_a_wrong_kernel_compiler(host, tmp_path, script, words):
    install_compiler(tmp_path / "sfpi", script)
    assert re.search(f"{words}.*: install Tenstorrent's sfpi 7.89.0", refusal())


def test_a_compiler_in_ttnns_own_folder_comes_before_the_systems(host, tmp_path):
    host.setenv("TT_METAL_RUNTIME_ROOT", str(tmp_path))
    install_compiler(tmp_path / "runtime/sfpi", banner("7.1.0"))
    assert "is sfpi 7.1.0" in refusal()


def test_the_release_of_sfpi_is_the_one_that_ttnn_names():
    named = (find_ttnn_package() / "tt_metal/sfpi-version").read_text()
    assert f"sfpi_version='{sdk.SFPI_VERSION}'" in named


def test_a_timeout_that_is_not_a_number(host):
    host.setenv("TT_METAL_OPERATION_TIMEOUT_SECONDS", "never")
    assert "TT_METAL_OPERATION_TIMEOUT_SECONDS is 'never'" in refusal()


def test_another_release_of_ttnn(host):
    host.setattr(probing, "installed_version", lambda: "0.60.1")
    assert "0.60.1 is installed" in refusal()
    assert "pip install ttnn==0.81.1" in refusal()


@pytest.mark.parametrize(
    ("python", "machine", "words"),
    [
        ((3, 12, 1), "x86_64", "not installed: pip install ttnn==0.81.1"),
        ((3, 11, 7), "x86_64", "Python 3.10 and 3.12, and this is 3.11"),
        ((3, 12, 1), "aarch64", "Linux on x86_64, and this is Linux on aarch64"),
    ],
)
def test_no_ttnn(host, python, machine, words):
    host.setitem(sys.modules, "ttnn", None)
    host.setattr(probing, "sys", types.SimpleNamespace(version_info=python))
    host.setattr(probing.platform, "machine", lambda: machine)
    assert words in refusal()


def test_listing_backends_does_not_import_ttnn():
    code = (
        "import sys, tokenplane; print('ttnn' in [b.name for b in tokenplane.list_backends()], 'ttnn' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]
