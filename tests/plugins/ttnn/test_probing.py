"""Each thing that can be missing is named, with its remedy."""

import subprocess
import sys
import types

import pytest

import tokenplane as tp
from tokenplane_ttnn import probing


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A machine with ttnn, its compiler and two cards."""
    for name in ("TT_METAL_MOCK_CLUSTER_DESC_PATH", "TT_METAL_RUNTIME_ROOT", "TT_METAL_SIMULATOR"):
        monkeypatch.delenv(name, raising=False)
    for folder in ("dev/0", "dev/1", "dev/by-id", "sfpi"):
        (tmp_path / folder).mkdir(parents=True)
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
