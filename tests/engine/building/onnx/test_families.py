"""Qwen3.5 and the language model of Qwen3-VL, which have three axes of position, and what is refused by name."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.engine.building.onnx.damage import fuzz
from tests.engine.building.onnx.exporters import by_genai, by_torch, copy_settings
from tests.engine.building.onnx.graphs import edited, fused, nodes, set_attribute
from tests.support.tiny_models import (
    HYBRIDS,
    SIZES,
    edit_json,
    engine_logprobs,
    oracle_logprobs,
    random_tokens,
    save_model,
    save_random,
)
from tokenplane import TokenplaneError, UnsupportedError
from tokenplane_engine import LLM
from tokenplane_engine.building.onnx import conversion

ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_interleaved": True}
TEXT = {
    "qwen3_vl": {"head_dim": 32, "rope_parameters": ROPE | {"mrope_section": [6, 5, 5]}},
    "qwen3_5": HYBRIDS["qwen3_5_text"]
    | {"head_dim": 64, "rope_parameters": ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}},
}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in TEXT}
    for family, folder in folders.items():
        vision = TOWER | {"deepstack_visual_indexes": [0] if family == "qwen3_vl" else []}
        config = transformers.AutoConfig.for_model(family, text_config=SIZES | TEXT[family], vision_config=vision)
        save_random(transformers.AutoModelForImageTextToText.from_config(config), folder)
        edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folders


@pytest.fixture(scope="module")
def hybrid(sources, tmp_path_factory):
    return by_genai(sources["qwen3_5"], tmp_path_factory.mktemp("hybrid"))


def whole_model(source):
    return transformers.AutoModelForImageTextToText.from_pretrained(source, attn_implementation="eager")


def assert_same_model(imported, source, tolerance):
    tokens = random_tokens(70)
    with LLM(imported, backend="cpu", threads=1, kv_cache_dtype="float32") as llm:
        expected = oracle_logprobs(whole_model(source), tokens)
        np.testing.assert_allclose(engine_logprobs(llm, tokens), expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize("family", TEXT)
def test_genais_export_matches_transformers(family, with_config, sources, tmp_path, imported):
    folder = by_genai(sources[family], tmp_path / "export")
    if with_config:
        copy_settings(sources[family], folder)
    assert_same_model(imported(folder), sources[family], 2e-3)


@pytest.mark.slow
def test_a_hybrid_in_half_precision_is_read_and_probed(sources, tmp_path, imported):
    staging = imported(by_genai(sources["qwen3_5"], tmp_path / "export", "fp16", "cuda"))
    assert_same_model(staging, sources["qwen3_5"], 0.1)  # Its weights are rounded, and the oracle's are not.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_num_key_heads": 1, "linear_key_head_dim": 32}, "linear_num_key_heads of layer 0 is 2 in the graph"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim of layer 0 is 4"),
        ({"layer_types": ["full_attention", "linear_attention", "linear_attention"]}, "kind of layer 0 is recurrent"),
        ({"rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}}, r"mrope_section is \[3, 3, 2\] in the graph"),
        ({"rope_parameters": ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}, "size .* is 16 in"),
    ],
)
def test_a_hybrid_with_another_configuration_is_refused(changes, cause, sources, hybrid, tmp_path, imported):
    folder = shutil.copytree(hybrid, tmp_path / "export")
    copy_settings(sources["qwen3_5"], folder)
    edit_json(folder / "config.json", text_config=SIZES | TEXT["qwen3_5"] | changes)
    with pytest.raises(TokenplaneError, match=cause):
        imported(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "attribute", "value", "cause"),
    [
        ("LinearAttention", "update_rule", "gated", "has update_rule b'gated'"),
        ("LinearAttention", "scale", 1.01, "scales its queries by 0.2525"),
        ("CausalConvWithState", "activation", "none", "does not end in a SiLU"),
        ("GatedRMSNorm", "epsilon", 1e-5, "rms_norm_eps of model.layers.0.linear_attn.norm"),
        ("LpNormalization", "p", 1, "has p 1"),
        ("MRotaryEmbedding", "mrope_layout", 0, "does not interleave"),
    ],
)
def test_a_hybrid_with_another_setting_is_refused(op, attribute, value, cause, hybrid, tmp_path, imported):
    folder = shutil.copytree(hybrid, tmp_path / "export")
    with edited(folder) as model:
        set_attribute(nodes(model, op)[0], attribute, value)
    with pytest.raises(TokenplaneError, match=cause):
        imported(folder)


@pytest.mark.slow
def test_damaged_hybrids_give_only_clear_errors(hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "probe", lambda *_: None)
    assert len(fuzz(shutil.copytree(hybrid, tmp_path / "export"), 300, tmp_path / "staging")) > 5


class LanguageModel(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.decoder, self.head = model.model.language_model, model.lm_head

    def forward(self, tokens, mask, positions):
        given = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        return self.head(self.decoder(**given, use_cache=False).last_hidden_state)


@pytest.mark.slow
def test_the_probe_tells_apart_three_axes_that_torch_spells_out(sources, tmp_path, imported):
    source, folder, tokens = sources["qwen3_vl"], tmp_path / "export", torch.ones(2, 7, dtype=torch.long)
    copy_settings(source, folder)
    inputs, axes = (tokens, tokens.clone(), torch.arange(7).repeat(3, 2, 1)), {0: "batch", 1: "length"}
    shapes = [axes, axes, {1: "batch", 2: "length"}]
    torch.onnx.export(LanguageModel(whole_model(source)).eval(), inputs, folder / "model.onnx", dynamic_shapes=shapes)
    assert_same_model(imported(folder), source, 2e-3)
    other = TEXT["qwen3_vl"] | {"rope_parameters": ROPE | {"mrope_section": [10, 3, 3]}}
    edit_json(folder / "config.json", text_config=SIZES | other)
    with pytest.raises(TokenplaneError, match="of a probe"):
        imported(folder)


@pytest.mark.slow
def test_torchs_nemotron_h_is_refused_by_name(tmp_path, imported):
    folder = by_torch(save_model(tmp_path / "source", "nemotron_h"), tmp_path / "export")
    with pytest.raises(UnsupportedError, match=r"model_type 'nemotron_h' is not read from ONNX.*its checkpoint"):
        imported(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "qwen3_5_text"}, "qwen3_5 is only read with LinearAttention nodes"),
        ({"draft_vocab_size": 100}, "an EAGLE draft is not read from ONNX"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "an EAGLE draft is not read from ONNX"),
    ],
)
def test_what_is_not_read_is_refused_by_name(changes, cause, source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UnsupportedError, match=cause):
        imported(folder)
