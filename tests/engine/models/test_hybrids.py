"""Models with recurrent layers: against transformers, and under every schedule that moves their state."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.support.beams import STOPS, beams, transformers_beams
from tests.support.comparison import assert_matches
from tests.support.stand_ins import Fault, Poison, Recorder, Rigid
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_models import (
    HYBRIDS,
    VOCAB,
    edit_json,
    engine_logprobs,
    greedy,
    oracle,
    oracle_logprobs,
    random_tokens,
    save_model,
    tokens_of,
)
from tokenplane import OutOfMemoryError, Purpose, TokenplaneError, UnsupportedError
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.ngram import Ngram

QWEN, NEMOTRON = HYBRIDS


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: save_model(tmp_path_factory.mktemp(family), family) for family in HYBRIDS}


@pytest.fixture(params=HYBRIDS)
def hybrid(request, folders):
    return folders[request.param]


@pytest.mark.parametrize("backend", ["cpu", "reference", Rigid])
def test_a_hybrid_matches_at_every_position(open_llm, hybrid, backend):
    assert_matches(open_llm, hybrid, backend=backend, max_num_batched_tokens=64, extensions=[Poison()])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (QWEN, {"layer_types": ["linear_attention"] * 2 + ["full_attention"], "attention_bias": True}),
        (QWEN, {"tie_word_embeddings": True, "linear_conv_kernel_dim": 2, "dtype": torch.bfloat16}),
        (QWEN, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "partial_rotary_factor": 0.5}}),
        (NEMOTRON, {"hybrid_override_pattern": "*-M", "use_bias": True, "mlp_bias": True, "use_conv_bias": False}),
        (NEMOTRON, {"hybrid_override_pattern": "M*", "time_step_limit": (0.03, 0.06), "n_groups": 1}),
    ],
    ids=str,
)
def test_each_option_of_a_family_matches(open_llm, tmp_path, family, config):
    assert_matches(open_llm, save_model(tmp_path, family, **config))


def test_the_published_spellings_are_read(open_llm, folders, tmp_path):
    older = shutil.copytree(folders[NEMOTRON], tmp_path / "nemotron")
    removed = "layers_block_type", "layer_types", "n_groups", "time_step_limit"
    edit_json(older / "config.json", *removed, hybrid_override_pattern="M-*M-", mamba_n_groups=2)
    wrapped = shutil.copytree(folders[QWEN], tmp_path / "qwen")
    text = json.loads((wrapped / "config.json").read_text())
    del text["layer_types"], text["architectures"]
    outer = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    (wrapped / "config.json").write_text(json.dumps(outer | {"text_config": text | {"full_attention_interval": 2}}))
    for edited, family in ((older, NEMOTRON), (wrapped, QWEN)):
        assert open_llm(edited).generate("hello", greedy(8)) == open_llm(folders[family]).generate("hello", greedy(8))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        (NEMOTRON, {"layers_block_type": ["moe", "attention"], "n_group": None}, "n_group must be above 0"),
        (NEMOTRON, {"layers_block_type": ["mamba", "mlp"]}, "no attention layer"),
        (NEMOTRON, {"layers_block_type": [["mamba"]]}, "layers_block_type"),
        (NEMOTRON, {"time_step_limit": [1, 0]}, "time_step_limit"),
        (NEMOTRON, {"n_groups": 3}, "n_groups"),
        (NEMOTRON, {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        (QWEN, {"layer_types": ["full_attention"]}, "layer_types"),
        (QWEN, {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        (QWEN, {"rope_parameters": {"mrope_section": [1, 2]}}, "mrope_section"),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_refused_by_name(open_llm, folders, tmp_path, family, changes, named):
    shutil.copy(folders[family] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(TokenplaneError, match=named):
        open_llm(tmp_path)


def test_decoding_and_beams_match_transformers(open_llm, hybrid):
    llm, model, prompt = open_llm(hybrid, kv_cache_dtype="float32"), oracle(hybrid), random_tokens(19)
    output = llm.generate([prompt], greedy(30, logprobs=0))[0].outputs[0]
    expected = oracle_logprobs(model, prompt + output.token_ids)[len(prompt) - 1 : -1]
    assert output.token_ids == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose([next(iter(row.values())) for row in output.logprobs], expected.max(axis=1), atol=2e-4)
    (result,) = llm.generate([prompt], beams(3, 8, stop_token_ids=STOPS))
    assert [beam.token_ids for beam in result.outputs] == transformers_beams(model, prompt, 3, 8, STOPS)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_seqs": 3, "max_num_batched_tokens": 7, "trace": "all"},
        {"max_num_seqs": 16, "block_size": 4, "num_blocks": 24},
        {"max_num_seqs": 1, "trace": "none"},
    ],
    ids=str,
)
def test_each_request_has_the_bits_that_it_has_alone(open_llm, hybrid, settings):
    kinds = [greedy(25), greedy(12, temperature=1.0, seed=1, n=3), beams([2, 4, 3], 9), greedy(1, prompt_logprobs=1)]
    prompts, params = [random_tokens(1 + 5 * seed, seed) for seed in range(8)], kinds * 2
    alone = open_llm(hybrid)
    expected = [alone.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    llm = open_llm(hybrid, extensions=[Poison()], fallback=False, **settings)
    assert llm.generate(prompts, params) == expected
    stats = llm.stats()
    assert stats.free_blocks == stats.total_blocks
    assert stats.preemptions > 0 or "num_blocks" not in settings


def test_a_failed_step_or_copy_leaves_no_slot_held_or_dirty(open_llm, hybrid):
    faults = [Fault("replay_trace", RuntimeError("glitch")), Fault("copy", RuntimeError("glitch"))]
    llm = open_llm(hybrid, max_num_seqs=2, block_size=1, extensions=faults)
    for params in (greedy(5), beams(2)):
        assert "glitch" in str(llm.generate("hello", params, return_errors=True)[0])
    assert llm.generate(["a", "b"], beams(2)) == open_llm(hybrid).generate(["a", "b"], beams(2))


def test_only_attention_layers_have_blocks_and_states_go_through_the_hooks(open_llm, folders):
    open_llm(folders[NEMOTRON], max_num_seqs=5, enable_prefix_caching=False, extensions=[recorder := Recorder()])
    shapes = {purpose: [s.shape for s in recorder.of("allocate") if s.purpose is purpose] for purpose in Purpose}
    assert len(shapes[Purpose.PAGED_KV]) == 2
    assert shapes[Purpose.RECURRENT_STATE] == [(5, 4, 24, 16)] * 2
    assert shapes[Purpose.CONV_STATE] == [(5, 4 * 24 + 2 * 2 * 16, 4)] * 2
    with pytest.raises(OutOfMemoryError, match="lower max_num_seqs"):
        open_llm(folders[NEMOTRON], backend="cpu", backend_options={"memory_bytes": 8 << 20}, max_num_seqs=512)


@pytest.mark.parametrize("right", [0, 2, 4], ids=["all rejected", "partly accepted", "all accepted"])
def test_a_state_is_wound_back_over_rejected_drafts(open_llm, hybrid, monkeypatch, right):
    prompts, params = [random_tokens(20), random_tokens(33, seed=1)], greedy(40, logprobs=3)
    plain = open_llm(hybrid, block_size=4)
    expected = plain.generate(prompts, params)
    texts = {result.prompt_token_ids[0]: result.prompt_token_ids + result.outputs[0].token_ids for result in expected}

    def draft(tokens, depth):
        following = texts[tokens[0]][len(tokens) :][:depth]
        return DraftTree([[token if at < right else (token + 1) % VOCAB for at, token in enumerate(following)]])

    monkeypatch.setattr(Ngram, "propose", lambda _, budgets: [draft(one.sequence.tokens, one.depth) for one in budgets])
    llm = open_llm(
        hybrid, speculative={"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}, block_size=4
    )
    assert llm.generate(prompts, params) == expected
    assert plain.stats().steps - llm.stats().steps >= {0: 0, 2: 18, 4: 30}[right]
    assert llm.stats().drafted_tokens > 30

    # The states that it saved on the way are sound too.
    next_turn = [texts[prompts[0][0]] + [7]]
    assert llm.generate(next_turn, greedy(1, logprobs=3)) == open_llm(hybrid).generate(next_turn, greedy(1, logprobs=3))


def test_a_draft_model_cannot_be_a_hybrid(open_llm, hybrid, tiny):
    with pytest.raises(UnsupportedError, match="recurrent layers"):
        open_llm(tiny, speculative={"method": "draft", "model": hybrid})


def test_an_adapter_matches_peft_also_where_a_projection_runs_in_parts(open_llm, hybrid, tmp_path):
    targets = ["q_proj", "o_proj", "up_proj", "in_proj", "in_proj_qkv", "in_proj_a"]
    adapter, ids = save_adapter(hybrid, tmp_path, target_modules=targets), random_tokens(40)
    found = engine_logprobs(open_llm(hybrid, kv_cache_dtype="float32", max_lora_rank=8), ids, lora=adapter)
    np.testing.assert_allclose(found, oracle_logprobs(adapted(hybrid, adapter), ids), atol=1e-2)
    assert np.abs(found - oracle_logprobs(oracle(hybrid), ids)).max() > 0.3


def test_a_quantised_hybrid_stays_close(open_llm, hybrid):
    prompts = [random_tokens(20, seed) for seed in range(20)]
    exact, rounded = (tokens_of(open_llm(hybrid, quantization=q).generate(prompts, greedy(1))) for q in (None, "int8"))
    assert sum(a == b for a, b in zip(exact, rounded, strict=True)) >= 15
