"""The engine on a device with a largest buffer: right results, defaults that shrink, and settings that are refused.

The tiny models' matrices, in float32, take 99 kB (the embedding), 61 kB (the MLP's), 37 kB and 12 kB (attention's).
"""

import functools
import logging

import numpy as np
import pytest
import torch

from tests.support.beams import STOPS, beams, transformers_beams
from tests.support.comparison import assert_matches
from tests.support.lm_heads import HEADS, predict
from tests.support.stand_ins import Recorder, Rigid, limited
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_models import (
    HYBRIDS,
    engine_logprobs,
    greedy,
    oracle,
    oracle_logprobs,
    random_tokens,
    save_model,
    tokens_of,
)
from tests.support.tiny_vision_model import embedded_prompt, every_logprob, expected_logprobs, scene
from tokenplane import (
    InvalidInputError,
    LoraCacheConfig,
    PagedKVCacheConfig,
    Purpose,
    QuantFormat,
    UnsupportedError,
    WarmupConfig,
    hookimpl,
)
from tokenplane_cpu import CpuBackend
from tokenplane_engine import BuilderConfig, build
from tokenplane_reference import ReferenceBackend

LIMIT = 32_768
"""It holds 16 blocks of float32 keys, 31 rows of logits, and 51 rows of the MLP."""
IDS = random_tokens(70)
CPU = {"backend": limited(LIMIT, CpuBackend), "threads": 1}


@pytest.fixture
def open_limited(open_llm):
    return functools.partial(open_llm, backend=limited(LIMIT), fallback=False)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("llama", {"hidden_size": 42, "intermediate_size": 301, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("mistral", {"sliding_window": 11}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
        *[(family, {}) for family in HYBRIDS],
    ],
    ids=str,
)
def test_each_family_matches_transformers_with_its_matrices_split(open_llm, tmp_path, family, config):
    folder = save_model(tmp_path, family, **config)
    assert_matches(open_llm, folder, backend=limited(LIMIT))
    assert_matches(open_llm, folder, **CPU)


def test_a_picture_matches_transformers(open_limited, vl, model):
    ids, pixels, grid = scene(0, (4, 6), (3, 5))
    new, found = every_logprob(open_limited(vl), embedded_prompt(model.model, ids, pixels, grid), 4)
    np.testing.assert_allclose(found, expected_logprobs(model, ids + new[:-1], pixels, grid), atol=2e-4)


def test_a_device_of_fixed_shapes_and_untied_embeddings_matches_transformers(open_llm, tmp_path):
    assert_matches(open_llm, save_model(tmp_path, tie_word_embeddings=True), backend=limited(70_000, Rigid))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_quantised_matrices_keep_their_values_when_they_are_split(open_llm, tmp_path, quantization, tied):
    folder = save_model(tmp_path, tie_word_embeddings=tied, intermediate_size=320)
    formats = tuple(QuantFormat(bits=bits, group_size=32, zero_points=tied) for bits in (8, 4))
    settings = {"quantization": quantization, "fallback": False, "block_size": 4}
    whole = open_llm(folder, backend=limited(None, weight_formats=formats), **settings)
    split = open_llm(folder, backend=limited(14_000, weight_formats=formats), **settings)
    np.testing.assert_allclose(engine_logprobs(split, IDS), engine_logprobs(whole, IDS), atol=2e-4)


def test_a_tied_embedding_is_stored_once_and_the_layers_share_their_selectors(open_limited, tmp_path):
    recorder = Recorder()
    open_limited(save_model(tmp_path, tie_word_embeddings=True), extensions=[recorder])
    weights = [spec for spec in recorder.of("allocate") if spec.purpose in (Purpose.WEIGHT, Purpose.EMBEDDING)]
    assert sum(spec.nbytes for spec in weights if spec.shape[0] == 258) == 258 * 96 * 4
    assert len(set(weights)) == len(weights)


def test_a_limit_that_nothing_reaches_changes_no_buffer_and_no_bit(open_llm):
    runs = []
    for backend in (ReferenceBackend, limited(1 << 30)):
        recorder = Recorder()
        llm = open_llm(backend=backend, extensions=[recorder])
        runs.append((llm.generate([IDS], greedy(3, logprobs=3)), recorder.of("allocate")))
    (plain, plain_specs), (found, specs) = runs
    assert found == plain
    assert [spec for spec in specs if spec.name != "placeholder"] == plain_specs


def test_adapters_match_pefts_over_split_matrices(open_limited, tiny, tmp_path):
    folder = save_adapter(tiny, tmp_path, r=16)
    llm = open_limited(max_lora_rank=16, lora_cache=LoraCacheConfig(dtype="float32"))
    expected = oracle_logprobs(adapted(tiny, folder), IDS)
    np.testing.assert_allclose(engine_logprobs(llm, IDS, lora=folder), expected, atol=2e-4)
    assert [tier.max_pages_per_block for tier in llm.lora_cache] == [1, 1]


def test_beams_match_transformers(open_limited, tiny):
    tokens, scores = transformers_beams(oracle(tiny), IDS[:21], 4, 12, STOPS)
    (result,) = open_limited().generate([IDS[:21]], beams(4, 12, stop_token_ids=STOPS))
    assert [output.token_ids for output in result.outputs] == tokens
    assert [output.score for output in result.outputs] == pytest.approx(scores, abs=1e-4)


def test_a_bound_lm_head_is_split_as_the_models_own_is(open_limited, tiny):
    llm = open_limited(max_lm_heads=2)
    for index in range(2):
        llm.bind_lm_head(index, HEADS[index])
    found = tokens_of(llm.generate([IDS[:9]], greedy(4, lm_head=[0, 1, 1, 0])))
    assert found == [predict(oracle(tiny), IDS[:9], HEADS[[0, 1, 1, 0]])[0]]


def test_a_crowd_has_the_bits_of_its_requests_alone_on_cpu(open_llm):
    llm = open_llm(**CPU, fallback=False, trace="all", warmup=WarmupConfig(prefill_batch_sizes=(1, 4)))
    prompts, params = [random_tokens(3 + seed, seed) for seed in range(40)], greedy(5, logprobs=2, prompt_logprobs=1)
    crowd = llm.generate(prompts, params)
    assert crowd[::13] == [llm.generate([prompt], params)[0] for prompt in prompts[::13]]


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_built_engine_is_cut_to_the_device_and_gives_the_same(open_llm, tiny, tmp_path, quantization):
    build(tiny, tmp_path / "engine", BuilderConfig(max_batch_size=64), quantization=quantization)
    whole = open_llm(tmp_path / "engine", backend="reference")
    split = open_llm(tmp_path / "engine", backend=limited(20_000), fallback=False)
    assert (whole.max_num_seqs, split.max_num_seqs) == (64, 20_000 // (258 * 4))
    np.testing.assert_allclose(engine_logprobs(split, IDS), engine_logprobs(whole, IDS), atol=2e-4)


def test_the_default_pool_is_the_largest_that_fits_and_the_log_says_what_that_costs(open_limited, caplog):
    with caplog.at_level(logging.WARNING, "tokenplane"):
        llm = open_limited()
    assert (llm.kv_cache.num_blocks, llm.max_num_seqs) == (16, 31)
    (line,) = caplog.messages
    assert "limits the context to 256 of 700 tokens" in line
    assert "32,768 bytes" in line
    assert len(tokens_of(llm.generate([random_tokens(250)], greedy(6)))[0]) == 6
    with pytest.raises(InvalidInputError, match=r"holds 256: .*32,768 bytes.*kv_cache_dtype float16"):
        llm.generate([random_tokens(257)], greedy(1))


def test_nothing_is_logged_where_the_context_fits(open_limited, caplog):
    with caplog.at_level(logging.WARNING, "tokenplane"):
        llm = open_limited(max_model_len=256, kv_cache=PagedKVCacheConfig(max_num_blocks=1000))
    assert (llm.kv_cache.num_blocks, caplog.messages) == (16, [])


def test_spare_blocks_count_against_the_limit(open_llm):
    class Spares(limited(LIMIT)):
        @hookimpl
        def spare_blocks(self):
            return 3

    assert open_llm(backend=Spares).kv_cache.num_blocks == 16 - 3


def test_the_page_tables_bound_a_pool_of_small_blocks(open_llm, tmp_path):
    folder = save_model(tmp_path, head_dim=2, num_key_value_heads=1)
    llm = open_llm(folder, backend=limited(LIMIT), block_size=1, fallback=False)
    assert llm.page_layout.prefill_width == LIMIT // (31 * 4)
    prompts = [[token] for token in range(31)]
    expected = open_llm(folder, backend="reference").generate(prompts, greedy(2))
    assert tokens_of(llm.generate(prompts, greedy(2))) == tokens_of(expected)


def test_the_rotary_tables_bound_a_pool_that_the_device_packs(open_llm, tmp_path):
    class Packs(limited(LIMIT, kv_bits=4)):
        allocate = ReferenceBackend.allocate

    llm = open_llm(save_model(tmp_path, head_dim=64, num_key_value_heads=1), backend=Packs)
    assert llm.kv_cache.num_blocks * 16 == LIMIT // (32 * 4)


def test_recurrent_states_bound_the_sequences(open_limited, tmp_path):
    folder = save_model(tmp_path, "qwen3_5_text")
    assert open_limited(folder).max_num_seqs == LIMIT // (4 * 16 * 24 * 4)
    with pytest.raises(UnsupportedError, match=r"max_num_seqs 6 .* use 5 or less"):
        open_limited(folder, max_num_seqs=6)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("num_blocks", 16),
        ("max_model_len", 256),
        ("max_num_seqs", 31),
        ("max_num_batched_tokens", 51),
        ("max_lora_rank", 64),
    ],
)
def test_a_setting_past_the_limit_is_refused_and_the_value_that_is_offered_works(open_limited, name, most):
    with pytest.raises(UnsupportedError, match=f"{name} {most + 2} .* 32,768 bytes: use {most} or less"):
        open_limited(**{name: most + 2})
    assert len(tokens_of(open_limited(**{name: most}).generate([IDS], greedy(2)))[0]) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_memory_bytes": 1 << 20}, "kv_cache_memory_bytes 1048576 .* 32,768 bytes: use 131072 or less"),
        ({"block_size": 512}, "block_size 512 .* 32,768 bytes: use a smaller one"),
        ({"backend": limited(1000)}, "even the smallest step .* 1,000 bytes"),
    ],
)
def test_what_cannot_fit_is_refused_before_a_weight_is_loaded(open_limited, settings, message):
    recorder = Recorder()
    with pytest.raises(UnsupportedError, match=message):
        open_limited(**settings, extensions=[recorder])
    assert recorder.of("allocate") == []


def test_a_quantised_matrix_of_which_one_group_is_too_wide_is_refused(open_llm):
    with pytest.raises(UnsupportedError, match=r"embed_tokens.* 8,000 bytes: .* unquantised"):
        open_llm(backend=limited(8000), quantization="int8")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"slots_per_page": 129}, "slots_per_page 129 .* use 128 or less"),
        ({"slots_per_page": 32, "max_pages_per_block": 5}, "max_pages_per_block 5 .* use 4 or less"),
        ({"page_width": 20_000}, "page_width 20000 .* use a smaller one"),
        ({"total_num_pages": 600}, "total_num_pages 600 .* use 585 or less"),
    ],
)
def test_an_adapter_cache_past_the_limit_is_refused(open_limited, fields, message):
    with pytest.raises(UnsupportedError, match=message):
        open_limited(max_lora_rank=4, lora_cache=LoraCacheConfig(**fields))
