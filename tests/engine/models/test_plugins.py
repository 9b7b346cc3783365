"""Families from other packages, and the guide to writing one."""

import re
import sys

import numpy as np
import pytest

from tests.support.comparison import assert_matches
from tests.support.llama_cpp_files import write_file
from tests.support.llama_cpp_models import llama_as_gguf
from tests.support.paths import ROOT
from tests.support.tiny_models import edit_json, engine_logprobs, oracle, oracle_logprobs, random_tokens, save_model
from tokenplane import PluginError, UnsupportedError
from tokenplane_engine import models
from tokenplane_engine.models.description import describe_model

GUIDE = (ROOT / "docs/writing-a-model.md").read_text(encoding="utf-8")
EXAMPLE = ROOT / "examples/starcoder2-model"
HEAD = "from tokenplane_engine.models import *\nfrom tokenplane_starcoder2 import Starcoder2, Starcoder2Config\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a module whose class `Family` is the plugin for the model type "novel"."""

    def add(source, module="vendor"):
        (tmp_path / f"{module}.py").write_text(HEAD + source)
        metadata = tmp_path / f"{module}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[tokenplane.models]\nnovel = {module}:Family\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield add
    sys.modules.pop("vendor", None)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_installed_example_matches_transformers(open_llm, tmp_path, backend):
    assert_matches(open_llm, save_model(tmp_path, "starcoder2", sliding_window=11), backend=backend)


def test_the_guides_code_is_the_examples():
    source = (EXAMPLE / "src/tokenplane_starcoder2/__init__.py").read_text()
    blocks = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    shown = [block for block in blocks if "Starcoder2" in block]
    assert source.endswith("\n\n".join(shown))
    assert len(shown) == len(blocks) - 1  # The next test runs the other one.
    (entry_point,) = re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)
    assert entry_point in (EXAMPLE / "pyproject.toml").read_text()


def test_the_guides_mixture_of_experts_matches_transformers(open_llm, install, tmp_path):
    install(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[-1])
    folder = save_model(tmp_path / "model", "mixtral", num_local_experts=4)
    expected = open_llm(folder).generate("Hello")
    assert_matches(open_llm, folder)
    edit_json(folder / "config.json", model_type="novel")
    assert open_llm(folder).generate("Hello") == expected


def test_the_guides_mixture_of_experts_runs_from_a_gguf_file(open_llm, install, tmp_path):
    install(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[-1])
    folder = save_model(tmp_path / "model", "mixtral", num_local_experts=4)
    file = write_file(tmp_path / "novel.gguf", *llama_as_gguf(folder, architecture="novel"))
    ids = random_tokens(30)
    logprobs = engine_logprobs(open_llm(file, kv_cache_dtype="float32"), ids)
    np.testing.assert_allclose(logprobs, oracle_logprobs(oracle(folder), ids), atol=2e-4)


def test_the_guide_shows_every_public_name():
    names = [*models.__all__, *(f"ops.{name}" for name in models.ops.__all__)]
    assert [name for name in names if not re.search(rf"`{name}\b", GUIDE)] == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "importing vendor:Family raised ModuleNotFoundError"),
        ("Family = 3", "must be a CausalLM"),
        ("class Family(Starcoder2): pass", "that name in model_types"),
        (
            "class Config(Starcoder2Config, frozen=True): hidden_size = 8\n"
            "class Family(Starcoder2): model_types = ('novel',); config_class = Config",
            "Config.hidden_size needs a type annotation",
        ),
        (
            "class Family(Starcoder2):\n    model_types = ('novel',)\n"
            "    def forward(self, tokens): return self.layers(self.embed_tokens(tokens))",
            "must use a layer that is named lm_head",
        ),
    ],
)
def test_a_broken_plugin_is_named_and_harms_no_other_family(install, source, message):
    install(source)
    with pytest.raises(PluginError, match=message):
        describe_model({"model_type": "novel"})
    assert describe_model({"model_type": "starcoder2", "num_hidden_layers": 2}).layers == 2
    with pytest.raises(UnsupportedError, match=r"install a plugin .* novel, .* starcoder2"):
        describe_model({"model_type": "unknown"})


def test_two_plugins_for_one_model_type_are_refused(install):
    install("", "vendor")
    install("", "rival")
    with pytest.raises(PluginError, match="claimed by rival:Family and vendor:Family"):
        describe_model({"model_type": "novel"})
