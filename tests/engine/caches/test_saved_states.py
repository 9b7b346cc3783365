"""Prefix caching for hybrids, from the recurrent states that are saved at block edges."""

import pytest

from tests.support.stand_ins import Fault, Poison, Recorder, Rigid, limited
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import HYBRIDS, greedy, oracle, oracle_logprobs, random_tokens, save_model, tokens_of
from tokenplane import Purpose
from tokenplane_engine import Prompt

SCORED = greedy(20, logprobs=3)


@pytest.fixture(scope="module", params=HYBRIDS)
def hybrid(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def uncached(open_llm, hybrid):
    return open_llm(hybrid, enable_prefix_caching=False)


def hit_of(llm, uncached, prompt, params=SCORED, **more):
    """Run a prompt, check that it has the bits of an engine with no cache, and return its hit and its reply."""
    before = llm.stats().prefix_hit_tokens
    results = llm.generate([prompt], params, **more)
    assert results == uncached.generate([prompt], params, **more)
    return llm.stats().prefix_hit_tokens - before, tokens_of(results)[0]


def test_each_turn_of_a_chat_goes_on_from_the_last_reply(open_llm, hybrid, uncached):
    llm, history, computed = open_llm(hybrid, extensions=[Poison()]), [], 0
    for turn in range(6):
        history += random_tokens(45, turn)
        hit, reply = hit_of(llm, uncached, history)
        assert hit == computed - computed % 16
        history += reply
        computed = len(history) - 1
    assert llm.stats().computed_tokens < len(history) + 6 * 16


@pytest.mark.parametrize("length", [96, 99, 104, 111])
def test_a_template_that_rewrites_the_last_reply_still_hits_its_prompt(open_llm, hybrid, uncached, length):
    """As when a reply's reasoning, and the tag that opened it, are left out of the next turn."""
    llm, prompt = open_llm(hybrid), random_tokens(length)
    hit_of(llm, uncached, prompt, greedy(70))
    hit, _ = hit_of(llm, uncached, prompt[:-4] + random_tokens(30, 1))
    assert length - 24 <= hit <= length - 4


def test_a_shared_system_prompt_hits_from_the_third_request(open_llm, hybrid, uncached):
    llm, system = open_llm(hybrid), random_tokens(100)
    assert [hit_of(llm, uncached, system + random_tokens(60, seed))[0] for seed in (1, 2, 3, 4)] == [0, 0, 96, 96]


def test_requests_that_arrive_together_share_their_system_prompt(open_llm, hybrid, uncached):
    llm = open_llm(hybrid, max_num_batched_tokens=64)
    prompts = [random_tokens(200) + random_tokens(40, seed) for seed in range(1, 7)]
    assert llm.generate(prompts, SCORED) == uncached.generate(prompts, SCORED)
    assert llm.stats().prefix_hit_tokens >= 3 * 192


@pytest.mark.parametrize("backend", ["reference", Rigid])
def test_a_hit_gives_transformers_tokens_on_other_backends(open_llm, hybrid, backend):
    llm, prompt = open_llm(hybrid, backend=backend), random_tokens(150)
    llm.generate([prompt[:140]], greedy(1))
    (reply,) = tokens_of(llm.generate([prompt], greedy(8)))
    assert llm.stats().prefix_hit_tokens == 128
    assert reply == oracle_logprobs(oracle(hybrid), prompt + reply)[149:-1].argmax(axis=1).tolist()


def test_a_state_is_not_shared_across_salts_or_adapters(open_llm, hybrid, tmp_path):
    adapter, prompt = save_adapter(hybrid, tmp_path, target_modules=["q_proj", "up_proj"]), random_tokens(60)
    llm, uncached = (open_llm(hybrid, max_lora_rank=8, enable_prefix_caching=on) for on in (True, False))
    hit_of(llm, uncached, prompt)
    assert hit_of(llm, uncached, Prompt(token_ids=prompt, cache_salt="other"))[0] == 0
    assert hit_of(llm, uncached, prompt, lora=adapter)[0] == 0
    assert hit_of(llm, uncached, prompt, lora=adapter)[0] == 48


def test_the_least_recently_used_state_is_replaced_and_a_long_reply_keeps_one(open_llm, hybrid, uncached):
    llm, kept, lost = open_llm(hybrid, max_num_seqs=1), random_tokens(40, 1), random_tokens(40, 2)
    llm.generate([lost, kept], greedy(1))
    llm.generate([[5]], greedy(200))
    llm.generate([random_tokens(40, seed) for seed in range(3, 17)], greedy(1))
    assert [hit_of(llm, uncached, prompt, greedy(1))[0] for prompt in (kept, lost)] == [32, 0]


def test_as_many_chats_as_can_run_at_once_all_keep_their_states(open_llm, hybrid):
    llm, chats = open_llm(hybrid, num_blocks=2000), [[] for _ in range(32)]
    for turn in range(3):
        for index, history in enumerate(chats):
            history += random_tokens(45, 100 * turn + index)
            history += tokens_of(llm.generate([history], greedy(20)))[0]
    assert llm.stats().prefix_hit_tokens == 32 * (64 + 128)


def test_a_state_whose_copy_failed_is_never_used_and_fails_no_request(open_llm, hybrid, uncached):
    llm, prompt = open_llm(hybrid, extensions=[Poison(), Fault("copy", RuntimeError("glitch"))]), random_tokens(60)
    assert [hit_of(llm, uncached, prompt)[0] for _ in range(3)] == [0, 0, 48]


def test_saved_states_are_never_why_a_model_does_not_fit(open_llm, hybrid, caplog):
    settings = {"backend": limited(None), "num_blocks": 8, "max_num_seqs": 2, "max_num_batched_tokens": 16}
    recorder = Recorder()
    open_llm(hybrid, enable_prefix_caching=False, extensions=[recorder], **settings).generate([[1] * 40], greedy(2))
    specs = recorder.of("allocate")
    needed = sum(spec.nbytes for spec in specs)
    assert {spec.shape[0] for spec in specs if spec.purpose is Purpose.RECURRENT_STATE} == {2}
    llm = open_llm(hybrid, backend_options={"memory_bytes": needed}, **settings)
    assert "prefix caching is off" in caplog.text
    assert len(tokens_of(llm.generate([[1] * 40], greedy(2)))[0]) == 2
