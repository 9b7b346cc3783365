"""The code that backend authors copy declines a value that it does not know. Each tuned plugin has its own test."""

import importlib

import pytest

import tokenplane as tp
from tests.support.backend_guide import guide_code
from tests.support.unknown_values import wrongly_accepted
from tokenplane_conformance.tools.scaffold import write_scaffold


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_an_installed_backend_declines_it(backend):
    with tp.open_device(backend) as device:
        assert wrongly_accepted(device) == []


def test_the_scaffold_with_the_guides_code_declines_it(tmp_path, monkeypatch):
    package = write_scaffold("choosy", tmp_path) / "src/tokenplane_choosy"
    for file in ("kernels.py", "backend.py"):
        with (package / file).open("a") as source:
            source.write("\n\n" + guide_code(file).replace("AcmeBackend", "ChoosyBackend"))
    monkeypatch.syspath_prepend(package.parent)
    with tp.open_device(importlib.import_module("tokenplane_choosy.backend").TracingBackend) as device:
        assert wrongly_accepted(device) == []
