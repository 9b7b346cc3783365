"""`kv_cache_dtype="int8"` under each feature of the engine."""

import functools
import json

import numpy as np
import pytest
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tests.contract.version_1.plugin import Version1
from tests.support import command, sound_backends
from tests.support.beams import STOPS, beams
from tests.support.stand_ins import limited
from tests.support.tiny_families import MULTIMODAL, TINY, family_oracle, save_family
from tests.support.tiny_models import VOCAB, engine_logprobs, greedy, oracle, oracle_logprobs, random_tokens
from tokenplane import UnsupportedError
from tokenplane_engine import build
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.ngram import Ngram

IDS = random_tokens(90)
INT8 = {"kv_cache_dtype": "int8", "fallback": False}
TOKEN_BYTES = 2 * 2 * 2 * (16 + 2)  # The tiny Llama's layers, keys and values, KV heads, and a head with its scale.
WINDOWED, HYBRID, LATENT = "gemma3_text", "granitemoehybrid", "deepseek_v3"
FAMILIES = [
    name if name in (WINDOWED, HYBRID, LATENT) else pytest.param(name, marks=pytest.mark.slow)
    for name in (*TINY, *MULTIMODAL)
]


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))


def attend_over_rounded_heads(module, queries, keys, values, *more, **options):
    def rounded(heads):
        scales = (heads.abs().amax(-1, keepdim=True) / 127).to(torch.bfloat16).float()
        return (heads / scales).round() * scales

    return sdpa_attention_forward(module, queries, rounded(keys), rounded(values), *more, **options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_it_gives_what_transformers_gives_with_keys_and_values_rounded_so(open_llm, tiny, monkeypatch, backend):
    model = oracle(tiny)
    exact = oracle_logprobs(model, IDS)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", attend_over_rounded_heads)
    model.set_attn_implementation("sdpa")
    expected = oracle_logprobs(model, IDS)
    found = engine_logprobs(open_llm(backend=backend, max_num_batched_tokens=37, **INT8), IDS)
    # A few integers lie so near a tie that they may round either way, so the bound is on the mean.
    assert np.abs(found - expected).mean() < np.abs(exact - expected).mean() / 10


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_stays_near_float32_and_has_the_same_bits_in_a_crowd(open_llm, folder_of, name):
    llm = open_llm(folder_of(name), trace="none", **INT8)
    exact, found = oracle_logprobs(family_oracle(folder_of(name)), IDS), engine_logprobs(llm, IDS)
    assert np.median((np.exp(exact) * (exact - found)).sum(axis=1)) < 0.003  # The median, for a router's near-ties.

    params = greedy(8, logprobs=VOCAB)
    crowded = open_llm(folder_of(name), threads=3, trace="all", block_size=8, max_num_batched_tokens=37, **INT8)
    alone = llm.generate([IDS], params)[0]
    assert crowded.generate([IDS[:5], IDS, IDS[:50], IDS[7:40]], params)[1].outputs == alone.outputs


def test_shared_prefixes_and_preemption_change_no_bit(open_llm):
    prompts, params = [IDS[:24] + random_tokens(6, seed) for seed in range(4)], greedy(30, logprobs=5)
    alone = open_llm(enable_prefix_caching=False, max_num_seqs=1, **INT8).generate(prompts, params)
    llm = open_llm(block_size=8, num_blocks=12, **INT8)
    assert [result.outputs for result in llm.generate(prompts, params)] == [result.outputs for result in alone]
    assert llm.stats().preemptions
    assert llm.stats().prefix_hit_tokens


def test_each_beam_has_the_log_probability_of_its_own_text(open_llm):
    """The beams fork within a block, which is copied with its scales."""
    llm = open_llm(**INT8)
    (result,) = llm.generate([IDS[:20]], beams(3, 8, stop_token_ids=STOPS, length_penalty=0.0))
    for output in result.outputs:
        rows = engine_logprobs(llm, IDS[:20] + output.token_ids[:-1])[19:]
        assert output.score == pytest.approx(rows[np.arange(len(rows)), output.token_ids].sum(), abs=1e-4)


def test_a_draft_model_changes_no_bit(open_llm, tiny):
    params = greedy(30, logprobs=5)
    llm = open_llm(speculative={"method": "draft", "model": tiny, "adaptive": False}, **INT8)
    assert llm.generate([IDS[:25]], params) == open_llm(**INT8).generate([IDS[:25]], params)
    assert llm.stats().accepted_tokens > 15


def test_a_tree_of_drafts_whose_keys_must_move_changes_no_bit(open_llm, monkeypatch):
    params = greedy(30, logprobs=5)
    (plain,) = open_llm(**INT8).generate([IDS[:25]], params)

    def propose(_, budgets):
        (budget,) = budgets
        right = plain.outputs[0].token_ids[len(budget.sequence.tokens) - 25 :][: budget.depth]
        return [DraftTree([[(token + 1) % VOCAB for token in right], right], budget.nodes)]

    monkeypatch.setattr(Ngram, "branches", True)
    monkeypatch.setattr(Ngram, "propose", propose)
    llm = open_llm(speculative={"method": "ngram", "adaptive": False}, **INT8)
    assert llm.generate([IDS[:25]], params) == [plain]
    assert llm.stats().accepted_tokens > 15


def test_a_built_engine_gives_the_checkpoints_bits(open_llm, tiny, tmp_path):
    build(tiny, tmp_path / "engine")
    expected = engine_logprobs(open_llm(**INT8), IDS)
    np.testing.assert_array_equal(engine_logprobs(open_llm(tmp_path / "engine", **INT8), IDS), expected)


def test_blocks_that_go_to_the_fallback_and_back_lose_nothing(open_llm):
    settings = {"kv_cache_dtype": "int8", "max_num_batched_tokens": 37}
    idle, native = open_llm(backend=sound_backends.Idle, **settings), open_llm(backend="reference", **settings)
    np.testing.assert_array_equal(engine_logprobs(idle, IDS), engine_logprobs(native, IDS))
    assert idle.device.fallbacks["KVWrite"]


def test_a_budget_of_memory_counts_the_scales(open_llm):
    llm = open_llm(block_size=16, kv_cache_memory_bytes=10 * 16 * TOKEN_BYTES - 1, **INT8)
    assert (llm.kv_cache.dtype, llm.kv_cache.num_blocks) == ("int8", 9)


def test_inspect_counts_the_scales(tiny):
    status, output, _ = command.run("inspect", tiny, "--backend", "cpu", "--kv-cache-dtype", "int8", "--json")
    about = json.loads(output)
    assert (status, about["kv_cache_dtype"], about["kv_bytes_per_token"]) == (0, "int8", TOKEN_BYTES)


def test_it_is_offered_where_a_16_bit_cache_would_pass_the_largest_buffer(open_llm):
    backend = limited(40_000, kv_dtypes=("float16", "int8"))
    with pytest.raises(UnsupportedError, match="or kv_cache_dtype int8"):
        open_llm(backend=backend, max_model_len=700)
    assert open_llm(backend=backend, max_model_len=700, kv_cache_dtype="int8").max_model_len == 700


@pytest.mark.parametrize("backend", [Version1, sound_backends.Tiled])
def test_a_backend_that_lacks_it_refuses_it_by_name(open_llm, backend):
    with pytest.raises(UnsupportedError, match=r"KV cache dtype int8 is not supported by .*: use one of"):
        open_llm(backend=backend, kv_cache_dtype="int8")
