"""Plugins as they are really installed: a module, and metadata that names its entry point."""

import itertools
import subprocess
import sys
import textwrap

import importlib_metadata
import pytest

import tokenplane as tp
from tests.support.paths import ROOT
from tokenplane import PluginError

HEAD = """
import attrs
import tokenplane as tp
from tokenplane import hookimpl
from tests.support.fake_backends import Minimal
"""
_numbers = itertools.count()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Only what it installs is found."""
    monkeypatch.syspath_prepend(tmp_path)

    def entry_points(group):
        found = importlib_metadata.distributions(path=[str(tmp_path)])
        return [point for distribution in found for point in distribution.entry_points.select(group=group)]

    def add(name, body="pass", *, source=None, group="tokenplane.backends"):
        module = f"vendor_{next(_numbers)}"
        source = source or "class Plugin(Minimal):\n" + textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / f"{module}.py").write_text(HEAD + source)
        metadata = tmp_path / f"{module}-2.5.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 2.5\n")
        (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}:Plugin\n")
        return module

    monkeypatch.setattr(importlib_metadata, "entry_points", entry_points)
    return add


def opened(*arguments, **options):
    with tp.open_device(*arguments, **options) as device:
        return device


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        ({"source": "import libacme"}, "ModuleNotFoundError: No module named 'libacme'"),
        ({"source": "raise SystemExit('no licence')"}, "SystemExit: no licence"),
        ({"source": "class Plugin: pass"}, "not a subclass"),
        ({"source": "class Plugin(tp.Backend): pass"}, "states no contract version"),
        ({"source": "class Plugin(tp.Backend): contract_version = 1"}, "lacks the hooks capabilities, allocate, free"),
        ({"body": "contract_version = 7"}, f"version 7, and this tokenplane has version {tp.CONTRACT_VERSION}"),
        ({"body": "@hookimpl\ndef capture_trace(self): pass"}, "lacks the hooks replay_trace, release_trace"),
        ({"body": "@hookimpl\ndef read(self, buffer, start=0): pass"}, "gives start a default"),
        ({"body": "@hookimpl\ndef read(self, *, buffer): pass"}, "keyword-only"),
        ({"body": "@hookimpl\ndef read(self, offset): pass"}, "takes offset"),
        ({"body": "@hookimpl\ndef lanch(self): pass"}, "lanch, which is not a hook"),
        ({"body": "def synchronize(self): pass"}, "mark it with @hookimpl"),
        ({"body": "Options = dict"}, "not an attrs class"),
        ({"body": "@classmethod\ndef probe(cls): raise OSError('bus error')"}, "probing it raised OSError: bus error"),
    ],
)
def test_a_broken_plugin_is_named_with_its_cause_and_hides_no_other(install, caplog, plugin, cause):
    install("acme", **plugin)
    install("host")
    host, acme = tp.list_backends()
    assert (host.state, acme.state) == ("usable", "broken")
    assert cause in acme.reason
    with pytest.raises(PluginError, match="backend acme is broken"):
        tp.open_device("acme")
    assert opened("auto").name == "host"
    assert "acme" in caplog.text
    assert cause in caplog.text


def test_a_name_that_two_distributions_claim_names_both(install):
    first, second = install("acme"), install("acme")
    info = tp.inspect_backend("acme")
    assert info.state == "broken"
    assert f"{first} 2.5" in info.reason
    assert f"{second} 2.5" in info.reason


def test_auto_goes_by_priority_then_name_and_a_name_overrides_it(install):
    for name, priority in (("host", 10), ("zeta", 100), ("beta", 100), ("alpha", 0)):
        install(name, f"priority = {priority}")
    assert [info.name for info in tp.list_backends()] == ["beta", "zeta", "host", "alpha"]
    assert (opened("auto").name, opened("zeta").name) == ("beta", "zeta")


def test_a_backend_with_no_device_gives_its_remedy_and_never_turns_into_another(install):
    install("host")
    install(
        "acme", "priority = 100\n@classmethod\ndef probe(cls): return tp.Probe(devices=0, reason='load the driver')"
    )
    with pytest.raises(PluginError, match="acme is unavailable: load the driver"):
        tp.open_device("acme")
    assert opened("auto").name == "host"


def test_asking_by_name_imports_no_other_plugin(install):
    other, _ = install("other"), install("acme")
    opened("acme")
    assert other not in sys.modules


def test_probing_claims_nothing_and_an_index_picks_the_device(install):
    module = install(
        "acme",
        """
        claimed = []
        @classmethod
        def probe(cls): return tp.Probe(devices=2)
        def __init__(self, index, options): self.claimed.append(index)
        """,
    )
    tp.list_backends()
    opened("acme:1")
    assert sys.modules[module].Plugin.claimed == [1]
    with pytest.raises(PluginError, match="no device acme:2: acme has 2"):
        tp.open_device("acme:2")
    with pytest.raises(tp.InvalidInputError, match="NAME:INDEX"):
        tp.open_device("acme:-1")


def test_what_is_not_installed_is_said_so(install):
    with pytest.raises(PluginError, match="no usable backend is installed"):
        tp.open_device()
    install("acme")
    assert tp.inspect_backend("acne").state == "missing"
    with pytest.raises(PluginError, match=r"'acne' is not installed.*one of acme"):
        tp.open_device("acne")
    with tp.open_device("acme") as device, pytest.raises(PluginError, match="install tokenplane-reference"):
        device.allocate(
            tp.BufferSpec(shape=(1, 4), purpose=tp.Purpose.WEIGHT, quantization=tp.QuantFormat(bits=8, group_size=4))
        )


def test_an_installed_extension_takes_an_argument_and_a_broken_one_is_named(install):
    install("acme")
    source = "class Plugin:\n    seen = []\n    def __init__(self, *text): self.seen.append(text)"
    module = install("note", source=source, group="tokenplane.extensions")
    install("faulty", source="1 / 0", group="tokenplane.extensions")
    opened("acme", extensions=["note", "note=a=b.json"])
    assert sys.modules[module].Plugin.seen == [(), ("a=b.json",)]
    with pytest.raises(PluginError, match=r"faulty is broken.*ZeroDivisionError"):
        tp.open_device("acme", extensions=["faulty"])
    with pytest.raises(PluginError, match="one of faulty, note"):
        tp.open_device("acme", extensions=["other"])


def test_a_device_that_is_left_open_is_closed_on_ctrl_c():
    script = HEAD + textwrap.dedent("""
        class Plugin(Minimal):
            @hookimpl
            def close_device(self): print("closed")
        tp.open_device(Plugin)
        raise KeyboardInterrupt
    """)
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "closed\n"
