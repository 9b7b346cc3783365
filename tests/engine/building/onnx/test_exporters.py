"""What each real exporter writes comes back as the checkpoint that went in."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.torch import load_file

from tests.engine.building.onnx.exporters import by_genai, by_optimum, by_torch, copy_settings, save_embedding
from tests.engine.building.onnx.models import assert_same_model, assert_same_weights
from tests.support.tiny_models import edit_json
from tokenplane import InvalidInputError, UnsupportedError

pytestmark = pytest.mark.slow

DTYPES = {"fp16": np.float16, "float16": np.float16, "bf16": ml_dtypes.bfloat16, "bfloat16": ml_dtypes.bfloat16}
OPTIMUM = [
    *[(name, {}) for name in ("llama", "mistral", "qwen2", "qwen3", "linear")],
    ("qwen2", {"task": "text-generation", "dtype": "fp16"}),
    ("mistral", {"optimize": "O2"}),
    ("llama", {"optimize": "O1"}),
]


@pytest.fixture(scope="module")
def from_optimum(source, tmp_path_factory):
    jobs = [(source(name), tmp_path_factory.mktemp("optimum"), options) for name, options in OPTIMUM]
    by_optimum(*jobs)
    return jobs


@pytest.mark.parametrize("index", range(len(OPTIMUM)), ids=map(str, OPTIMUM))
def test_optimum(index, from_optimum, imported):
    original, folder, options = from_optimum[index]
    staging = imported(folder)
    assert_same_weights(staging, original, DTYPES.get(options.get("dtype"), np.float32))
    if "dtype" not in options:
        assert_same_model(staging, original)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"dynamo": True}),
        ("qwen3", {"dynamo": True, "dtype": "bfloat16", "embeds": True}),
        ("mistral", {"dynamo": True, "dtype": "float16", "attention": "eager"}),
        ("qwen2", {"dynamo": True, "opset_version": 23}),
        ("qwen3", {"dynamo": True, "optimize": False}),
        ("mistral", {"length": 40}),
        ("linear", {"opset_version": 14, "do_constant_folding": False}),
    ],
    ids=str,
)
def test_torch(name, options, source, tmp_path, imported):
    staging = imported(by_torch(source(name), tmp_path / "export", **options))
    assert_same_weights(staging, source(name), DTYPES.get(options.get("dtype"), np.float32))


def test_a_window_that_is_baked_into_a_mask_is_checked(source, tmp_path, imported):
    folder = by_torch(source("mistral"), tmp_path / "export", dynamo=True, length=40)
    assert_same_weights(imported(folder), source("mistral"))
    edit_json(folder / "config.json", sliding_window=25)
    with pytest.raises(InvalidInputError, match=r"does not compute what config\.json says"):
        imported(folder)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, ("fp32", "cpu")) for name in ("llama", "qwen2", "qwen3")],
        ("plain", ("fp16", "cuda")),
        ("llama", ("bf16", "cuda")),
        ("plain", ("fp16", "dml")),
        ("llama", ("fp32", "webgpu")),
        ("llama", ("fp16", "NvTensorRtRtx")),
        ("qwen2", ("fp32", "cpu", "prune_lm_head=true")),
        ("plain", ("fp32", "cpu", "exclude_embeds=true")),
    ],
    ids=str,
)
def test_genai_with_the_models_config_json(name, arguments, source, tmp_path, imported):
    folder = by_genai(source(name), tmp_path / "export", *arguments)
    copy_settings(source(name), folder)
    if "exclude_embeds=true" in arguments:
        save_embedding(load_file(source(name) / "model.safetensors")["model.embed_tokens.weight"], folder)
    assert_same_weights(imported(folder), source(name), DTYPES.get(arguments[0], np.float32))


@pytest.mark.parametrize("name", ["llama", "qwen2", "plain", "stretched"])
def test_genai_as_it_leaves_its_folder(name, source, tmp_path, imported):
    staging = imported(by_genai(source(name), tmp_path / "export"))
    assert_same_weights(staging, source(name))
    assert_same_model(staging, source(name), length=320)
    assert (staging / "chat_template.jinja").exists()
    assert json.loads((staging / "config.json").read_text())["eos_token_id"] == 257


def test_genai_needs_config_json_for_yarn(source, tmp_path, imported):
    with pytest.raises(InvalidInputError, match=r"copy the model's config\.json"):
        imported(by_genai(source("qwen3"), tmp_path / "export"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mistral", "sliding_window of layer 0 is absent in the graph and 24"),
        ("linear", "frequency 0 .* is 1 in the graph"),
    ],
)
def test_genais_export_is_refused_for_a_setting_that_it_drops(name, cause, source, tmp_path, imported):
    folder = by_genai(source(name), tmp_path / "export")
    copy_settings(source(name), folder)
    with pytest.raises(InvalidInputError, match=cause):
        imported(folder)


def test_genais_int4_is_refused(source, tmp_path, imported):
    with pytest.raises(UnsupportedError, match=r"it is quantised \(\w+ node"):
        imported(by_genai(source("qwen2"), tmp_path / "export", "int4"))
