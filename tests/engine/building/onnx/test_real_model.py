"""SmolLM2-135M, exported by each exporter and built into an engine, gives its checkpoint's own tokens."""

import shutil

import pytest

from tests.engine.building.onnx.exporters import by_genai, by_optimum, by_torch
from tests.support.tiny_models import SMOLLM, greedy, tokens_of
from tokenplane_engine import LLM, build
from tokenplane_engine.checkpoints.source import find_model

pytestmark = pytest.mark.slow

CHATS = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write a haiku about winter.")]
EXPORTS = {
    "optimum": lambda source, folder: by_optimum((source, folder, {})),
    "genai": by_genai,
    "genai-bf16": lambda source, folder: by_genai(source, folder, "bf16", "cuda"),
    "torchscript": by_torch,
}


def answers(model):
    with LLM(model, backend="cpu", threads=1) as llm:
        return tokens_of(llm.chat(CHATS, greedy(48)))


@pytest.fixture(scope="module")
def expected():
    return answers(SMOLLM)


@pytest.mark.parametrize("exporter", EXPORTS)
def test_an_engine_built_from_onnx_gives_the_checkpoints_tokens(exporter, expected, tmp_path, caplog):
    export, engine = tmp_path / "export", tmp_path / "engine"
    EXPORTS[exporter](find_model(SMOLLM), export)
    with caplog.at_level("INFO", "tokenplane"):
        build(export, engine)
    assert "of ONNX Runtime on 96 tokens" in caplog.text
    shutil.rmtree(export)
    assert answers(engine) == expected
    shutil.rmtree(engine)  # pytest keeps its last runs' folders, and these are large.
