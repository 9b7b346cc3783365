"""The scaffold, and the guide's code on top of it."""

import importlib
import json
import re
import subprocess
import venv

import pytest

import tokenplane as tp
from tests.support.backend_guide import guide_code
from tests.support.conformance_runs import SMALL, all_cases, failures, run_suite, verdicts
from tests.support.paths import ROOT
from tokenplane_conformance.tools.scaffold import write_scaffold


@pytest.mark.parametrize(
    ("selection", "verdict"),
    [
        (["-m", "dense and essential"], None),
        pytest.param(["-m", "dense", "--require", "dense=fallback"], "fallback", marks=pytest.mark.slow),
    ],
    ids=["essential", "dense"],
)
def test_the_scaffold_is_short_and_conforms_with_fallbacks(command, conform, tmp_path, selection, verdict):
    assert command("new-backend", "my-npu").status == 0
    folder = tmp_path / "tokenplane-my-npu"
    assert sum(len(path.read_text().splitlines()) for path in folder.rglob("*.py")) < 150
    assert 'my-npu = "tokenplane_my_npu:MyNpuBackend"' in (folder / "pyproject.toml").read_text()
    done = conform("tokenplane_my_npu:MyNpuBackend", *selection, "--envelope", "small", path=[folder / "src"])
    assert (done.status, done.report["verdict"]) == (0, verdict), done.output
    assert done.report["counts"]["fell_back"]


@pytest.mark.parametrize("name", ["", "Acme", "9x", "a b", "../x", "a--b", "auto", "engine", "reference"])
def test_a_bad_or_taken_name_is_refused(tmp_path, name):
    with pytest.raises(tp.InvalidInputError, match="name"):
        write_scaffold(name, tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_the_scaffold_overwrites_nothing(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for folder, named in ((tmp_path, "is not empty"), (tmp_path / "README.md", "cannot be written")):
        with pytest.raises(tp.InvalidInputError, match=named):
            write_scaffold("acme", folder)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.filterwarnings("ignore:invalid value")  # The guide computes its padding rows, which hold NaN.
def test_following_the_guide_earns_native(tmp_path, monkeypatch):
    package = write_scaffold("acme", tmp_path) / "src/tokenplane_acme"
    for file in ("kernels.py", "backend.py"):
        with (package / file).open("a") as source:
            source.write("\n\n" + guide_code(file))
    monkeypatch.syspath_prepend(package.parent)
    dense = [case.id for case in all_cases() if case.feature == "dense"]  # The guide builds no other feature set.
    report = run_suite(importlib.import_module("tokenplane_acme.backend").TracingBackend, *dense, envelope=SMALL)
    assert failures(report) == {}
    assert verdicts(report)["dense"] == "native"
    assert not report["families"]["traces"]["core_default"]


def test_the_manuals_test_ids_exist():
    manual = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("conformance.md", "writing-a-backend.md")
    )
    named = re.findall(r"\b\w+/test_\w+\.py(?:::\w+(?:\[[^\]]+\])?)?", manual)
    assert named
    assert [name for name in named if not any(case.id.startswith(name) for case in all_cases())] == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_scaffold_conforms_and_generates_in_a_new_environment(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)

    def run(program, *words):
        return subprocess.check_output([tmp_path / "env/bin" / program, *words], cwd=tmp_path, text=True)

    run("pip", "install", f"{ROOT / 'core'}[conformance]")
    run("tokenplane", "new-backend", "acme", "--dir", "plugin")
    run("pip", "install", "./plugin")
    assert "torch" not in run("pip", "list")
    run("tokenplane", "conform", "--backend", "acme", "--report", "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "fallback"
    prompt = ["HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"]
    assert "Paris" in run("tokenplane", "generate", *prompt, "--backend", "acme", "--max-tokens", "6")
