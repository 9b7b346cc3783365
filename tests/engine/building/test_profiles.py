"""The builder's keys, the profiles that follow from them, and their effects on a running engine."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.engine.building.test_folder import save_map
from tests.support import tiny_drafters as toy
from tests.support.mock_hub import NAME, hub_in_use
from tests.support.stand_ins import Recorder, Rigid
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import EOS, edit_json, greedy, oracle, random_tokens, save_model
from tokenplane import InvalidInputError, Purpose, kernels
from tokenplane_engine import BuilderConfig, build
from tokenplane_engine.building.description import describe

DEFAULTS = {
    "max_input_len": 1024,
    "max_batch_size": 4,
    "max_kv_cache_capacity": 4096,
    "max_lora_rank": 0,
    "eagle_base": False,
    "eagle_draft": False,
    "trt_native_ops": False,
}
LIMITS = {"max_batch_size": 3, "max_input_len": 40, "max_kv_cache_capacity": 64}


def profiles(folder):
    stored = json.loads((folder / "config.json").read_text())["profiles"]
    return [{name: list(span.values()) for name, span in stored[phase].items()} for phase in ("context", "generation")]


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ({"max_verify_tree_size": 9, "max_draft_tree_size": 8}, {}),
        ({"eagle_base": True}, {"eagle_base": True, "max_verify_tree_size": 60}),
        ({"eagle_draft": True, "max_draft_tree_size": 8}, {"eagle_draft": True, "max_draft_tree_size": 8}),
        ({"profiling_detailed": True}, {"profiling_detailed": True}),
        (
            {"max_num_seqs": 9, "max_model_len": 99},
            {"max_batch_size": 9, "max_kv_cache_capacity": 99, "max_input_len": 99},
        ),
    ],
)
def test_a_configuration_is_written_with_the_keys_that_apply_and_read_back(given, written):
    assert BuilderConfig.from_dict(given).to_dict() == DEFAULTS | written
    assert BuilderConfig.from_dict(DEFAULTS | written).to_dict() == DEFAULTS | written


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"max_batch_size": "4"}, "max_batch_size"),
        ({"max_batch_size": True}, "max_batch_size"),
        ({"max_kv_cache_capacity": None}, "max_kv_cache_capacity"),
        ({"max_input_len": 5000}, "max_input_len 5000 is above max_kv_cache_capacity"),
        ({"max_lora_rank": -1}, "max_lora_rank"),
        ({"trt_native_ops": 1}, "trt_native_ops"),
        ({"eagle_base": True, "eagle_draft": True}, "exclude each other"),
        ({"max_batch": 4}, "'max_batch' is not a builder setting"),
        ({"max_batch_size": 4, "max_num_seqs": 5}, "given twice"),
        ([], "object"),
    ],
)
def test_a_bad_key_is_refused_by_name(given, named):
    with pytest.raises(InvalidInputError, match=named):
        BuilderConfig.from_dict(given)


def test_default_lengths_are_lowered_to_the_models_and_others_are_refused(tiny, tmp_path):
    assert build(tiny, tmp_path / "a") == BuilderConfig(max_input_len=700, max_kv_cache_capacity=700)
    with pytest.raises(InvalidInputError, match="max_kv_cache_capacity 701 is above the model's limit of 700"):
        build(tiny, tmp_path / "b", BuilderConfig(max_kv_cache_capacity=701))


def test_the_profiles_of_a_hybrid_follow_the_rules(built, tmp_path):
    source = save_model(tmp_path / "source", "qwen3_5_text")
    context, generation = profiles(built(source, **LIMITS, max_lora_rank=1, max_lm_heads=2))
    common = {
        "context_lengths": [[1], [3], [3]],
        "kv_start_index": [[1], [3], [3]],
        "rotary_table": [[64, 8]] * 3,
        "last_token_index": [[1, 1], [3, 1], [3, 1]],
        "lm_head": [[258, 96]] * 3,
        "lora_rank": [[0], [0], [1]],
        "kv_cache": [[1, 2, 0, 32], [3, 2, 64, 32], [3, 2, 64, 32]],
        "recurrent_state": [[1, 4, 16, 24], [3, 4, 16, 24], [3, 4, 16, 24]],
        "conv_state": [[1, 160, 4], [3, 160, 4], [3, 160, 4]],
    }
    for found, tokens in ((context, [[1, 1], [3, 20], [3, 40]]), (generation, [[1, 1], [3, 1], [3, 1]])):
        assert found == common | {"tokens": tokens, "embeddings": [[*dims, 96] for dims in tokens]}


def test_the_profiles_size_the_buffers_and_the_warm_up_and_inspect_knows_the_memory(built, open_llm):
    engine = built(**LIMITS)
    llm = open_llm(engine, trace="all", extensions=[recorder := Recorder()])
    llm.warmup()
    captured = recorder.of("capture_trace")
    assert {("prefill", 1, 1), ("prefill", 60, 3), ("prefill", 120, 3), ("decode", 3, 3)} <= {c[:3] for c in captured}
    assert max(rows for _, rows, *_ in captured) == 120
    llm.generate([random_tokens(length, length) for length in (40, 3, 17, 40, 29)], greedy(99))
    assert recorder.of("capture_trace") == captured
    specs, memory = recorder.of("allocate"), describe(engine)["memory_bytes"]
    assert [spec.shape for spec in specs if spec.name == "cos"] == [(64, 8)]
    assert sum(spec.nbytes for spec in specs if spec.purpose is Purpose.PAGED_KV) == memory["kv_cache"]
    assert sum(spec.nbytes for spec in specs if spec.name.endswith(".weight")) == memory["weights"]
    assert sum(spec.nbytes for spec in specs) <= memory["total"] * 2


def test_what_is_outside_the_profiles_is_refused_with_the_option_that_allows_it(built, open_llm, tiny, tmp_path):
    engine, adapter = built(**LIMITS, max_lora_rank=4), save_adapter(tiny, tmp_path / "adapter", r=8)
    for settings, remedy in [
        ({"max_num_seqs": 4}, "--max-batch-size 4"),
        ({"max_model_len": 65}, "--max-kv-cache-capacity 65"),
        ({"max_num_batched_tokens": 121}, "--max-input-len 41"),
        ({"max_lora_rank": 5}, "--max-lora-rank 5"),
        ({"max_lm_heads": 1}, "--max-lm-heads 1"),
        ({"speculative": {"method": "medusa", "model": "heads"}}, "--eagle-base"),
    ]:
        with pytest.raises(InvalidInputError, match=remedy):
            open_llm(engine, **settings)
    prompts = [[1] * 41, [1], [1] * 40]
    long, too_wide, good = open_llm(engine).generate(
        prompts, greedy(99), lora=[None, adapter, None], return_errors=True
    )
    assert "--max-input-len 41" in str(long)
    assert "--max-lora-rank 8" in str(too_wide)
    assert len(good.outputs[0].token_ids) == 64 - 40
    expected = open_llm(max_lora_rank=8).generate("hi", greedy(5), lora=adapter)
    assert open_llm(built(max_lora_rank=8)).generate("hi", greedy(5), lora=adapter) == expected


def launches(open_llm, engine):
    llm = open_llm(engine, trace="none", extensions=[recorder := Recorder()])
    return llm.generate("hello", greedy(3)), recorder.of("launch")


def test_basic_kernels_only_leaves_out_the_fused_ones(built, open_llm):
    (usual, fused), (same, basic) = (launches(open_llm, built(trt_native_ops=flag)) for flag in (False, True))
    assert any(isinstance(kernel, kernels.FUSED) for kernel in fused)
    assert all(isinstance(kernel, kernels.BASIC) for kernel in basic)
    assert same == usual


def test_detailed_profiling_keeps_layers_and_shapes_in_the_labels(built, open_llm):
    plain, detailed = (
        {kernel.label for kernel in launches(open_llm, built(profiling_detailed=flag))[1]} for flag in (False, True)
    )
    assert "down_proj" in plain
    assert not any(re.search(r"\d", label) for label in plain)
    assert "layers.1.down_proj [96, 160]" in detailed


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model, and an untrained EAGLE-3 draft for it."""
    speaker = save_model(tmp_path_factory.mktemp("speaker"), **toy.SHAPE, num_hidden_layers=toy.LAYERS)
    torch.manual_seed(0)
    draft = toy.Eagle3(oracle(speaker).model.embed_tokens)
    return speaker, toy.save(draft, tmp_path_factory.mktemp("draft"), draft.config)


def test_a_draft_is_built_from_a_revision_on_the_hub(built, pair, tmp_path, monkeypatch):
    speaker, draft = pair
    engine, expected = built(speaker, eagle_base=True), built(speaker, "expected", eagle_base=True)
    built(draft, "expected", eagle_draft=True)
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(draft, "v1")
        hub.publish(speaker)
        build(NAME, engine, BuilderConfig(eagle_draft=True), revision="v1")
    assert (engine / "draft/config.json").read_text() == (expected / "draft/config.json").read_text()


def test_a_base_speculates_with_the_draft_that_was_built_into_it(built, open_llm, pair, caplog):
    speaker, draft = pair
    engine = built(speaker, **LIMITS, eagle_base=True, max_verify_tree_size=9)
    assert open_llm(engine).stats().drafted_tokens == 0
    built(draft, eagle_draft=True, max_draft_tree_size=6)
    assert (
        load_file(engine / "draft/d2t.safetensors")["d2t"].tolist()
        == load_file(draft / "model.safetensors")["d2t"].tolist()
    )
    assert profiles(engine)[1]["tree_mask"] == [[1, 1, 1], [3, 4, 4], [3, 9, 9]]
    assert profiles(engine / "draft")[1]["target_features"] == [[1, 1, 192], [3, 3, 192], [3, 6, 192]]
    assert describe(engine)["draft"]["builder_config"]["max_batch_size"] == 3

    prompts = [random_tokens(9, seed) for seed in range(3)]
    expected = open_llm(speaker).generate(prompts, greedy(12))
    for settings, drafts in (({}, True), ({"speculative": {"method": "none"}}, False), ({"backend": Rigid}, False)):
        llm = open_llm(engine, **settings)
        assert llm.generate(prompts, greedy(12)) == expected
        assert bool(llm.stats().drafted_tokens) == drafts
    assert "draft is not used" in caplog.text
    llm = open_llm(engine, speculative={"method": "eagle3", "adaptive": False}, extensions=[recorder := Recorder()])
    llm.warmup()
    assert {("prefill", 16, 3), ("prefill", 32, 3)} <= {c[:3] for c in recorder.of("capture_trace")}
    llm.generate(prompts[:1], greedy(3))
    assert 0 < llm.stats().drafted_tokens <= 9 - 1
    for key in ("max_verify_tree_size", "max_draft_tree_size"):
        with pytest.raises(InvalidInputError, match=f"--{key.replace('_', '-')} 10"):
            open_llm(engine, speculative={"method": "eagle3", key: 10})


def test_a_draft_must_fit_its_base(built, open_llm, pair, tmp_path):
    speaker, draft = pair
    built(speaker)
    with pytest.raises(InvalidInputError, match="--eagle-base"):
        built(draft, eagle_draft=True)
    built(speaker, eagle_base=True, vocab_map=save_map(tmp_path / "kept.safetensors", np.array([0, EOS])))
    with pytest.raises(InvalidInputError, match="lacks the draft's token"):
        built(draft, eagle_draft=True)
    engine, other = built(speaker, eagle_base=True), built(speaker, "other", eagle_base=True, max_batch_size=2)
    with pytest.raises(InvalidInputError, match="max_batch_size 9 cannot be set for a draft"):
        built(draft, eagle_draft=True, max_batch_size=9)
    built(draft, eagle_draft=True)
    with pytest.raises(InvalidInputError, match="is a draft"):
        open_llm(engine / "draft")
    (engine / "draft").rename(other / "draft")
    with pytest.raises(InvalidInputError, match="was not built into this engine"):
        open_llm(other)
    (wrong := tmp_path / "wrong").mkdir()
    for path in draft.iterdir():
        (wrong / path.name).write_bytes(path.read_bytes())
    edit_json(wrong / "config.json", target_hidden_size=32)
    with pytest.raises(InvalidInputError, match="target_hidden_size"):
        built(wrong, eagle_draft=True)
