"""The engine on a device that cannot report its memory."""

import logging

import pytest

from tests.support.comparison import assert_matches
from tests.support.stand_ins import limited
from tests.support.tiny_models import greedy, random_tokens, save_model, tokens_of
from tokenplane import OutOfMemoryError, defaults

SILENT = limited(None)
BLOCK_BYTES = 2 * 2 * (2 * 16 * 16 * 4)  # Layers, keys and values, and a block of float32.
SMALL_STEPS = {"max_num_batched_tokens": 16, "max_num_seqs": 4}


def test_the_default_cache_takes_one_gibibyte_at_most(open_llm, tmp_path, caplog):
    folder = save_model(tmp_path, max_position_embeddings=1 << 19, num_key_value_heads=6, head_dim=32)
    with caplog.at_level(logging.WARNING, "tokenplane"):
        llm = open_llm(folder, backend=SILENT)
    assert llm.kv_cache.num_blocks == (1 << 30) // (6 * BLOCK_BYTES)
    assert "does not report its memory; give max_model_len or num_blocks" in caplog.text
    assert open_llm(folder, backend=SILENT, max_model_len=400_000).kv_cache.num_blocks == 400_000 // 16


def test_nothing_is_refused_on_the_assumed_total(open_llm, monkeypatch, tmp_path):
    monkeypatch.setattr(defaults, "ASSUMED_MEMORY_BYTES", 1000)
    monkeypatch.setattr("tokenplane_engine.device_limits.MODEST_BYTES", 1000)
    settings = {"num_blocks": 50, "max_num_seqs": 8, "max_lora_rank": 4}
    assert_matches(open_llm, save_model(tmp_path, "qwen3_5_text"), backend=SILENT, **settings)


def test_a_declared_total_sizes_the_cache_and_refuses_larger_weights(open_llm):
    llm = open_llm(backend=limited(None, memory_bytes=2_200_000, lazy_memory=False), **SMALL_STEPS)
    assert 500_000 < llm.kv_cache.num_blocks * BLOCK_BYTES < 2_200_000 - 760_000  # The weights take 0.77 MB.
    assert llm.kv_cache.num_blocks < 4 * 44  # With more memory, four whole contexts.
    with pytest.raises(OutOfMemoryError, match=r"the weights need 0\.8 MB .* has 0\.5 MB free"):
        open_llm(backend=limited(None, memory_bytes=500_000))


@pytest.mark.parametrize("largest_buffer", [None, 100_000])
def test_a_default_pool_with_no_room_is_halved_and_leaves_room_for_the_steps(open_llm, caplog, largest_buffer):
    options = {"backend_options": {"memory_bytes": 1_550_000}, **SMALL_STEPS}
    with caplog.at_level(logging.WARNING, "tokenplane"):
        llm = open_llm(backend=limited(largest_buffer), fallback=False, **options)
    assert f"context to {llm.kv_cache.num_blocks * 16} of 700 tokens: Limited has no room" in caplog.text
    prompts, params = [random_tokens(40, seed) for seed in range(4)], greedy(4, prompt_logprobs=1)
    assert tokens_of(llm.generate(prompts, params)) == tokens_of(open_llm(backend=SILENT).generate(prompts, params))


def test_a_pool_that_the_user_sized_is_never_made_smaller(open_llm):
    with pytest.raises(OutOfMemoryError, match=r"no room for (keys|values)"):
        open_llm(backend=SILENT, backend_options={"memory_bytes": 1_900_000}, num_blocks=500, **SMALL_STEPS)


def test_steps_that_have_no_room_are_refused_at_the_start(open_llm):
    with pytest.raises(OutOfMemoryError, match=r"activations need .* lower max_num_batched_tokens"):
        open_llm(backend=SILENT, backend_options={"memory_bytes": 1_900_000})
