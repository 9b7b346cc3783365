"""Models whose weights are scaled far from the usual, in ways that leave transformers' result as it was."""

import numpy as np
import peft
import pytest
import torch

from tests.support.rescaling import rescale, scale_values
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import engine_logprobs, greedy, oracle, oracle_logprobs, random_tokens, save_model
from tokenplane import Capabilities, UnsupportedError, hookimpl
from tokenplane_engine import build
from tokenplane_reference import ReferenceBackend

IDS = random_tokens(40)
SCALES = [2.0**17, 2.0**-24]
ONE_GROUP = {"num_key_value_heads": 6}
"""Each query head has keys and values of its own, so that a channel has one partner."""


def assert_right_by_default(open_llm, folder, source=None):
    expected = oracle_logprobs(oracle(source or folder), IDS)
    np.testing.assert_allclose(engine_logprobs(open_llm(folder), IDS), expected, atol=2e-4)


@pytest.mark.parametrize("scale", [*SCALES, 2.0**-90])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5_text", "nemotron_h"])
def test_scaled_values(open_llm, tmp_path, family, scale):
    assert_right_by_default(open_llm, scale_values(save_model(tmp_path, family, dtype=torch.bfloat16), scale))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("channels", [slice(16, 32), slice(5, 6)], ids=["a head", "a channel"])
def test_some_scaled_values(open_llm, tmp_path, scale, channels):
    assert_right_by_default(open_llm, scale_values(save_model(tmp_path, **ONE_GROUP), scale, channels))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    ("family", "part", "channels"),
    [("qwen2", "proj", slice(None)), ("llama", "proj", slice(3, 16, 8)), ("qwen3", "norm", slice(None))],
    ids=["biased", "a rotary pair", "normed"],
)
def test_keys_scaled_against_queries(open_llm, tmp_path, scale, family, part, channels):
    save_model(tmp_path, family, **ONE_GROUP)
    rescale(tmp_path, {f"k_{part}": scale, f"q_{part}": 1 / scale}, channels=channels)
    assert_right_by_default(open_llm, tmp_path)


@pytest.mark.parametrize("scale", SCALES)
def test_values_scaled_by_the_norm_before_them(open_llm, tmp_path, scale):
    undone = dict.fromkeys(["q_proj", "k_proj", "o_proj"], 1 / scale)
    assert_right_by_default(open_llm, rescale(save_model(tmp_path), {"input_layernorm": scale} | undone))


def test_a_bias_alone_can_be_too_large(open_llm, tmp_path):
    rescale(save_model(tmp_path, "qwen2"), {"v_proj.bias": 2.0**20, "o_proj": 2.0**-20})
    assert_right_by_default(open_llm, tmp_path)


@pytest.mark.parametrize("scale", [0.0, 1e-12])
def test_dead_channels_leave_the_cache_and_the_quantisation_as_they_are(open_llm, tmp_path, scale, caplog):
    rescale(save_model(tmp_path), dict.fromkeys(["k_proj", "v_proj", "up_proj", "lm_head"], scale), channels=slice(9))
    assert open_llm(tmp_path, quantization="int8").kv_cache.dtype == "float16"
    assert "not quantised" not in caplog.text


@pytest.mark.parametrize("scale", SCALES)
def test_a_built_engine(open_llm, tmp_path, scale):
    source = scale_values(save_model(tmp_path / "model", dtype=torch.bfloat16), scale)
    build(source, tmp_path / "engine")
    assert_right_by_default(open_llm, tmp_path / "engine", source)


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    ("rows", "columns", "channels"),
    [
        ("v_proj", ["o_proj"], slice(None)),
        ("v_proj", ["o_proj"], slice(16)),
        ("up_proj", ["down_proj"], slice(1)),
        ("post_attention_layernorm", ["gate_proj", "up_proj"], slice(32)),
        ("model.norm", ["lm_head"], slice(None)),
    ],
    ids=str,
)
def test_quantisation_loses_no_more_than_for_the_plain_model(open_llm, tmp_path, rows, columns, channels, scale, built):
    folder = save_model(tmp_path / "model", **ONE_GROUP)
    expected = oracle_logprobs(oracle(folder), IDS)

    def loss(model):
        return np.abs(engine_logprobs(open_llm(model, quantization="int8"), IDS) - expected).mean()

    plain = loss(folder)
    rescale(folder, {rows: scale}, dict.fromkeys(columns, 1 / scale), channels)
    if built:
        build(folder, tmp_path / "engine", quantization="int8")
    assert loss(tmp_path / "engine" if built else folder) < 1.2 * plain


@pytest.mark.parametrize("scale", SCALES)
def test_an_adapter_of_a_scaled_model(open_llm, tmp_path, scale):
    folder = save_model(tmp_path / "model")
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=["v_proj", "o_proj"])
    scale_values(folder, scale)
    rescale(adapter, {"v_proj.lora_B": scale}, {"o_proj.lora_A": 1 / scale}, file="adapter_model.safetensors")
    expected = oracle_logprobs(peft.PeftModel.from_pretrained(oracle(folder), adapter), IDS)
    np.testing.assert_allclose(
        engine_logprobs(open_llm(folder, max_lora_rank=8), IDS, lora=adapter), expected, atol=2e-4
    )


@pytest.mark.parametrize("scale", SCALES)
def test_a_scaled_draft_model_drafts_well_and_changes_no_bit(open_llm, editable, scale):
    llm = open_llm(speculative={"method": "draft", "model": scale_values(editable, scale), "adaptive": False})
    params = greedy(30, logprobs=2)
    assert llm.generate([IDS], params) == open_llm().generate([IDS], params)
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 0


def test_a_float16_cache_that_is_asked_for_comes_with_a_warning(open_llm, editable, caplog):
    assert open_llm(scale_values(editable, 2.0**-24), kv_cache_dtype="float16").kv_cache.dtype == "float16"
    assert "outside the range of float16" in caplog.text


class Halves(ReferenceBackend):
    @hookimpl
    def capabilities(self):
        return Capabilities(weight_dtypes=("float16",), kv_dtypes=("float16",))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("rows", "columns"), [("v_proj", "o_proj"), ("up_proj", "down_proj")])
def test_a_backend_with_only_float16_refuses(open_llm, editable, rows, columns, scale):
    open_llm(editable, backend=Halves)
    with pytest.raises(UnsupportedError, match="outside the range of float16"):
        open_llm(rescale(editable, {rows: scale}, {columns: 1 / scale}), backend=Halves)
