"""The manual's examples run, and its tables name every setting."""

import inspect
import re

import attrs
import pytest

from tests.support.paths import ROOT
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import SMOLLM
from tokenplane import LoraCacheConfig
from tokenplane_engine import LLM, BuilderConfig, SamplingParams
from tokenplane_engine.speculation.config import SpeculativeConfig


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("engine", "models", "builder", "adapters", "decoding"))]
)
def test_the_examples_run(page, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        for folder in re.findall(r'"(adapters/\w+)"', example):
            save_adapter(tiny, tmp_path / folder)
        names = {}
        exec(example.replace(SMOLLM, str(tiny)), names)
        assert names["llm"].stats().generated_tokens > 0


def test_the_embeddings_example_runs_on_real_models():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    assert names["similarities"][0] > names["similarities"][1]
    assert names["scores"][0] > names["scores"][1]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("engine.md", [*inspect.signature(LLM).parameters, *attrs.fields_dict(SamplingParams)]),
        ("builder.md", attrs.fields_dict(BuilderConfig)),
        ("adapters.md", attrs.fields_dict(LoraCacheConfig)),
        ("decoding.md", attrs.fields_dict(SpeculativeConfig)),
    ],
)
def test_every_setting_is_named(page, names):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert [name for name in names if not re.search(rf'`"?{name}\b', text)] == []
