"""Installs as users do, outside the checkout. `make test-install` builds the packages and runs this file."""

import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import transformers

from tests.install.environments import Environment, find_pythons, run
from tests.support.paths import ROOT
from tests.support.tiny_models import SMOLLM, oracle

pytestmark = [pytest.mark.slow, pytest.mark.own_target, pytest.mark.timeout(1800)]

DIST = ROOT / "build/dist"
PROMPT = "The capital of France is"
PARTS = ["engine", "reference", "cpu", "cuda", "ttnn", "conformance"]
BASE = {"tokenplane", "tokenplane-engine", "tokenplane-reference"}
# What each extra must bring, and no other may.
EXTRAS = {
    "reference": set(),
    "cpu": {"tokenplane-cpu"},
    "cuda": {"tokenplane-cuda", "cuda-bindings", "nvidia-cuda-nvrtc"},
    "ttnn": {"tokenplane-ttnn", "ttnn"},
    "conformance": {"tokenplane-conformance", "pytest"},
    "serve": {"fastapi", "uvicorn", "prometheus-client"},
    "onnx": {"onnx", "onnxruntime"},
    "ray": {"ray", "fastapi", "uvicorn", "prometheus-client"},
}
WATCHED = {"torch", "transformers", "peft", "hypothesis", "openai"}.union(*EXTRAS.values())


@pytest.fixture(scope="session")
def pythons():
    return find_pythons()


@pytest.fixture(scope="session")
def answer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    return tokenizer.decode(oracle(SMOLLM).generate(ids, do_sample=False, max_new_tokens=5)[0, ids.shape[1] :])


def copy_checkout(folder):
    """A repository of the files that git does not ignore, as they are now."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *words, cwd=folder)
    return folder


def requirement(way, folder):
    """What a user gives pip for `[cpu]`. Nothing in `folder` is needed afterwards."""
    if way == "path":
        return [f"{copy_checkout(folder)}/core[cpu]"]
    if way == "git":
        return [f"tokenplane[cpu] @ git+file://localhost{copy_checkout(folder)}#subdirectory=core"]
    folder.mkdir()
    for package in DIST.glob("*.whl" if way == "wheels" else "*.tar.gz"):
        shutil.copy(package, folder)
    return ["--find-links", folder, "tokenplane[cpu]"]


@pytest.mark.parametrize("way", ["path", "git", "wheels", "sources"])
@pytest.mark.parametrize("python", ["oldest", "newest"])
def test_an_install_generates_text(pythons, python, way, answer, tmp_path):
    environment = Environment(pythons[python], tmp_path / "environment")
    installed = environment.install(*requirement(way, tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    assert installed & (WATCHED | BASE) == BASE | EXTRAS["cpu"]
    assert [b["name"] for b in json.loads(environment.run("tokenplane", "backends", "--json")) if b["auto"]] == ["cpu"]
    assert environment.run("tokenplane", "generate", SMOLLM, PROMPT, "--max-tokens", "5") == answer + "\n"


def test_core_alone_brings_five_libraries(pythons, tmp_path):
    installed = Environment(pythons["newest"], tmp_path).install("--find-links", DIST, "tokenplane")
    installed -= {"zipp", "lazy-importer"}  # These come with importlib-metadata.
    assert installed == {"tokenplane", "attrs", "importlib-metadata", "ml-dtypes", "numpy", "pluggy"}


@pytest.mark.parametrize(
    ("extra", "python"),
    # Ray 2.61 has no wheel for Python 3.10.
    [*((name, "oldest") for name in EXTRAS if name != "ray"), ("ray", "newest"), ("ttnn", "newest")],
)
def test_an_extra_brings_only_what_it_needs_and_works(pythons, python, extra, answer, tmp_path):
    environment = Environment(pythons[python], tmp_path / "environment")
    installed = environment.install("--find-links", DIST, f"tokenplane[{extra}]")
    has_no_sdk = extra == "ttnn" and environment.run("python", "-V").split(".")[1] not in ("10", "12")
    assert installed & (WATCHED | BASE) == BASE | EXTRAS[extra] - ({"ttnn"} if has_no_sdk else set())
    states = {row["name"]: row["state"] for row in json.loads(environment.run("tokenplane", "backends", "--json"))}
    assert states.keys() == {"reference"} | {extra} & {"cpu", "cuda", "ttnn"}
    assert "broken" not in states.values()
    words = ["generate", SMOLLM, PROMPT, "--max-tokens", "5", "--backend", "reference"]
    assert environment.run("tokenplane", *words) == answer + "\n"
    if extra == "conformance":
        assert "verdict: native" in environment.run("tokenplane", "conform", "--backend", "reference", "-m", "dense")
        environment.run("tokenplane", "new-backend", "acme")
        assert "tokenplane-acme" in environment.install("./tokenplane-acme")
    modules = {
        "serve": "frontends.server.process",
        "onnx": "building.onnx.conversion",
        "ray": "frontends.cluster.server_replica",
    }
    if extra in modules:
        environment.run("python", "-c", f"import tokenplane_engine.{modules[extra]}")


def contents(package):
    if package.suffix == ".whl":
        with zipfile.ZipFile(package) as wheel:
            return {name: wheel.read(name) for name in wheel.namelist()}
    with tarfile.open(package) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}


@pytest.mark.parametrize("kind", ["whl", "tar.gz"])
@pytest.mark.parametrize("name", ["tokenplane", *(f"tokenplane_{part}" for part in PARTS)])
def test_a_package_holds_no_local_path_and_no_stand_in(name, kind):
    (package,) = DIST.glob(f"{name}-*.{kind}")
    files = contents(package)
    local = re.compile(rf"{re.escape(str(ROOT))}|{re.escape(str(Path.home()))}/|file://|/tmp/(build|tmp|pip)".encode())
    assert [path for path, data in files.items() if local.search(data)] == []
    assert [path for path in files if re.search(r"stand_in|emulator|shadow|mock|(^|/)tests/|\.pyc$", path)] == []
    assert [path for path, data in files.items() if re.search(rb"(?m)^\s*(from|import) tests\b", data)] == []
    if kind == "whl":
        assert {path.partition("/")[0] for path in files if ".dist-info/" not in path} == {name}
        assert f"{name}/py.typed" in files
