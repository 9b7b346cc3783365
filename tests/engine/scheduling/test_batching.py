"""Pages, prefix hits and preemption, through the whole engine."""

import pytest

from tests.support.stand_ins import Rigid
from tests.support.tiny_models import greedy, oracle, oracle_logits, random_tokens, save_model, tokens_of
from tokenplane import InvalidInputError, PagedKVCacheConfig, UnsupportedError, WarmupConfig
from tokenplane_engine import Prompt


def assert_greedy(model, result):
    prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
    assert oracle_logits(model, prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist() == output


def test_a_prompt_of_whole_pages_repeats_when_sent_twice(open_llm):
    llm, prompt = open_llm(block_size=8), random_tokens(32)
    assert llm.generate([prompt], greedy(6, logprobs=3)) == llm.generate([prompt], greedy(6, logprobs=3))
    assert llm.stats().prefix_hit_tokens == 24


def test_prompts_with_different_salts_share_no_page(open_llm):
    llm = open_llm()
    for salt, hits in (("a", 0), ("b", 0), ("a", 32)):
        llm.generate(Prompt(token_ids=random_tokens(40), cache_salt=salt), greedy(1))
        assert llm.stats().prefix_hit_tokens == hits


def test_prompt_log_probabilities_survive_a_cached_prefix_and_preemption(open_llm):
    prompt, params = random_tokens(100), greedy(10, prompt_logprobs=2)
    llm = open_llm(block_size=4, num_blocks=28, max_num_batched_tokens=9)
    llm.generate([prompt], greedy(1))
    assert llm.generate([[1, 2, 3], prompt], [greedy(60), params])[1] == open_llm().generate([prompt], params)[0]
    assert llm.stats().preemptions > 0


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_finishes(open_llm):
    llm = open_llm(block_size=4, num_blocks=5)
    large, short = llm.generate([random_tokens(21), [1, 2]], greedy(4), return_errors=True)
    assert isinstance(large, InvalidInputError)
    assert "KV cache holds 20" in str(large)
    assert len(short.outputs[0].token_ids) == 4


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_lengths_across_the_last_page_run_or_are_refused_and_leak_nothing(open_llm, backend):
    llm = open_llm(backend=backend, block_size=4, num_blocks=5, max_num_batched_tokens=8)
    handles = {length: llm.submit(random_tokens(length, seed=length), greedy(None)) for length in range(14, 21)}
    for length in (15, 18):
        handles[length].cancel()
    for length, handle in handles.items():
        output = handle.result().outputs[0]
        assert output.finish_reason == "length" or length in (15, 18)
        assert output.finish_reason == "cancelled" or length + len(output.token_ids) == 21
    with pytest.raises(InvalidInputError, match="too long"):
        llm.submit(random_tokens(21))
    assert llm.stats().free_blocks == 5


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("caching", [True, False])
def test_short_prompts_preempted_in_a_tiny_pool_match_transformers(open_llm, tiny, backend, caching):
    llm = open_llm(
        backend=backend, block_size=4, num_blocks=12, enable_prefix_caching=caching, kv_cache_dtype="float32"
    )
    model = oracle(tiny)
    for result in llm.generate([random_tokens(3, seed) for seed in range(5)], greedy(40)):
        assert_greedy(model, result)
    assert llm.stats().preemptions >= 4


def test_a_full_batch_then_a_smaller_one_on_its_trace_equals_eager(open_llm):
    prompts, params = [random_tokens(5 + seed, seed) for seed in range(8)], [greedy(4 + 3 * n) for n in range(8)]
    traced, eager = (open_llm(trace=mode, num_blocks=16) for mode in ("all", "none"))
    assert traced.generate(prompts, params) == eager.generate(prompts, params)


def test_one_greedy_prompt_in_eight_slots_gives_one_completion(open_llm):
    outputs = tokens_of(open_llm().generate(["the same"] * 8, greedy(20)))
    assert outputs == outputs[:1] * 8


@pytest.mark.parametrize("trace", ["none", "decode_only", "all"])
def test_a_backend_with_rigid_shapes_gets_only_steps_that_it_declared(open_llm, tmp_path, trace):
    folder = save_model(tmp_path, tie_word_embeddings=True)
    llm = open_llm(folder, backend=Rigid, trace=trace, num_blocks=13, fallback=False)
    shared, model = random_tokens(100), oracle(folder)
    prompts = [shared + random_tokens(length, length) for length in (29, 1, 157)] + [[7], random_tokens(30)]
    for result in llm.generate(prompts, greedy(40, prompt_logprobs=0)) + llm.generate(prompts, greedy(40)):
        assert_greedy(model, result)
    assert llm.stats().preemptions > 0
    assert llm.stats().prefix_hit_tokens > 0


def test_a_backend_that_captures_only_before_serving_replays_sampled_steps_by_default(open_llm):
    llm = open_llm(backend=Rigid)
    llm.generate([[1, 2]], greedy(5, temperature=1.0))
    assert (llm.stats().trace_replays, llm.stats().trace_misses) == (4, 0)


def test_a_backend_that_captures_only_before_serving_runs_other_shapes_eagerly(open_llm):
    llm = open_llm(backend=Rigid, warmup=WarmupConfig())
    captures = llm.stats().trace_captures
    llm.generate([[1, 2]], greedy(5, temperature=1.0))
    assert (llm.stats().trace_captures, llm.stats().trace_misses) == (captures, 4)
    with pytest.raises(UnsupportedError, match="only before serving"):
        llm.warmup(WarmupConfig(include_decode_top_k=True))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"block_size": 16}, "multiple of 32"),
        ({"block_size": 96}, "multiple of 32 that divides 64"),
        ({"kv_cache": PagedKVCacheConfig(memory_config="host")}, "one of device"),
        ({"quantization": "int8"}, "its own packing"),
        ({"max_num_seqs": 9}, "8 or less"),
        ({"max_num_batched_tokens": 32}, "64 or more"),
    ],
)
def test_a_setting_past_a_declared_limit_is_refused_with_the_remedy(open_llm, settings, remedy):
    with pytest.raises(UnsupportedError, match=remedy):
        open_llm(backend=Rigid, **settings)
