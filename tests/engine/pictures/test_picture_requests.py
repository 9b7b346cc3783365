"""Requests with pictures: their prompts, their limits, and how they share the engine."""

import threading

import attrs
import numpy as np
import pytest

from tests.support.beams import beams
from tests.support.overlapping import Overlapping
from tests.support.stand_ins import limited
from tests.support.tiny_models import TEMPLATE as TEXT_TEMPLATE
from tests.support.tiny_models import greedy
from tests.support.tiny_picture_models import IMAGE_TOKEN, TEMPLATE, draw, png_header, saved, says, url_part
from tokenplane import (
    DeviceLostError,
    InvalidInputError,
    OutOfMemoryError,
    TokenplaneError,
    UnsupportedError,
    hookimpl,
    kernels,
)
from tokenplane_engine.pictures.feature_cache import FeatureCache
from tokenplane_engine.pictures.picture import Picture
from tokenplane_engine.runtime import picture_queue
from tokenplane_engine.text.prompts import pictures_of

FIRST, SECOND = draw(30, 47), draw(30, 47, seed=1)
ONE = [says(FIRST, "What?")]
LAYERS_OF_A_PICTURE = 7 * 2  # The tiny SmolVLM sees those in seven tiles, with two layers.


class TowerWatch:
    """Counts the tower's layers, and calls `action` before each."""

    contract_version = 2

    def __init__(self, action=lambda: None):
        self.layers = 0
        self.action = action

    @hookimpl
    def launch(self, kernel):
        if isinstance(kernel, kernels.PackedAttention):
            self.layers += 1
            self.action()


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(picture_queue, "TURN_SECONDS", 0)


def test_a_pillow_image_gives_what_its_file_gives(open_llm, smol):
    llm = open_llm(smol)
    as_image = [says(FIRST, "What?", picture=lambda image: {"type": "image_pil", "image_pil": image})]
    assert llm.chat(as_image, greedy(3, logprobs=2)) == llm.chat(ONE, greedy(3, logprobs=2))


@pytest.mark.parametrize(("family", "token"), [("idefics3", "<image>"), ("qwen3_vl", "<|image_pad|>")])
def test_a_users_image_token_stays_text(open_llm, picture_model, family, token):
    llm = open_llm(picture_model(family))
    plain, spelt = llm.chat([[says("a", FIRST, "b")], [says(f"a{token}", FIRST, f"{token}b")]], greedy(1))
    assert spelt.prompt_token_ids.count(IMAGE_TOKEN) == plain.prompt_token_ids.count(IMAGE_TOKEN)
    assert len(spelt.prompt_token_ids) == len(plain.prompt_token_ids) + 2 * len(token)


def test_pictures_follow_their_messages_through_a_templates_repairs(open_llm, smol):
    refusals = (
        "{% for m in messages %}{% if m.role == 'system' or m.tool_calls | default([]) | length > 1 %}"
        "{{ raise_exception('no') }}{% endif %}{% endfor %}"
    )
    llm = open_llm(smol, chat_template=refusals + TEMPLATE.replace("PICTURE", "<image>"))
    calls = [{"id": id, "function": {"name": "f", "arguments": {}}} for id in "ab"]
    third = draw(9, 9)
    prompt = llm.chat_prompt([
        {"role": "system", "content": "Be brief."},
        says(third),
        {"role": "assistant", "content": "", "tool_calls": calls},
        says(SECOND, role="tool") | {"tool_call_id": "b"},
        says(FIRST, role="tool") | {"tool_call_id": "a"},
    ])  # fmt: skip
    assert prompt.text.startswith("<s>user: Be brief.\n\n<fake_token_around_image>")
    expected = [Picture.of_file(saved(image)) for image in (third, FIRST, SECOND)]
    assert [picture for picture, _ in pictures_of(prompt)] == expected


@pytest.mark.parametrize(
    ("settings", "chat", "named"),
    [
        ({}, [says(*[FIRST] * 33)], "33 pictures, and the limit is 32"),
        ({"limit_mm_per_prompt": {"image": 1, "video": 0}}, [says(FIRST), says(FIRST)], "the limit is 1"),
        ({"limit_mm_per_prompt": {"image": 0}}, ONE, "limit_mm_per_prompt turns them off"),
        ({}, [says(*[png_header(8000, 8000)] * 5)], "268,435,456 pixels in all"),
        # These have no pixels, so any decoding would give another error.
        ({"max_model_len": 40}, [says(png_header(99, 99))], "too long: its pictures alone take 40 tokens"),
        ({}, [says(png_header(99, 99), "word" * 200)], "the prompt is too long"),
        ({}, [says(FIRST, saved(SECOND)[:-99])], "picture 2: its data is cut short"),
        ({}, [says(FIRST, role="system")], "not supported under the role 'system'"),
        ({}, [says({"type": "image", "number": 0})], "type 'image' is not supported"),
        ({}, [says({"type": "video_url"})], "type 'video_url' is not supported"),
        ({"chat_template": TEXT_TEMPLATE}, ONE, "wrote <image> 0 times for 1 pictures"),
        ({"limit_mm_per_prompt": {"video": 1}}, ONE, "limit_mm_per_prompt must be like"),
        ({"mm_processor_kwargs": {"fps": 2}}, ONE, "mm_processor_kwargs has no 'fps'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_run_is_refused_before_the_tower_runs(open_llm, smol, settings, chat, named):
    watch = TowerWatch()
    with pytest.raises((InvalidInputError, UnsupportedError), match=named):
        open_llm(smol, extensions=[watch], **settings).chat(chat)
    assert watch.layers == 0


def test_truncation_may_cut_text_but_no_picture(open_llm, smol):
    llm = open_llm(smol)
    params = greedy(2, truncate_prompt_tokens=70, logprobs=1)
    longer, shorter = llm.chat([[says("a" * 90, FIRST)], [says("a" * 40, FIRST)]], params)
    assert longer.outputs == shorter.outputs
    with pytest.raises(InvalidInputError, match="cannot be truncated"):
        llm.chat([says(FIRST, "a" * 50)], params)


def test_a_repeated_picture_skips_the_tower_unless_the_salt_differs(open_llm, smol):
    llm = open_llm(smol, extensions=[watch := TowerWatch()], block_size=4)
    first = llm.chat(ONE, greedy(2, logprobs=1))
    assert watch.layers == LAYERS_OF_A_PICTURE
    llm.chat([*ONE, {"role": "assistant", "content": "Noise."}, says("And?", FIRST)], greedy(1))
    assert watch.layers == LAYERS_OF_A_PICTURE
    hits = llm.stats().prefix_hit_tokens
    assert hits >= len(first[0].prompt_token_ids) - 8

    assert llm.generate(attrs.evolve(llm.chat_prompt(ONE), cache_salt="other"), greedy(2, logprobs=1)) == first
    assert (watch.layers, llm.stats().prefix_hit_tokens) == (2 * LAYERS_OF_A_PICTURE, hits)


def test_the_cache_drops_the_picture_that_was_used_longest_ago():
    cache, features = FeatureCache(max_bytes=80), np.zeros(10, np.float32)
    pictures = [Picture.of_image(draw(2, 2, seed)) for seed in range(4)]
    cache.put("", pictures[0], features)
    cache.put("", pictures[1], features)
    cache.get("", pictures[0])
    cache.put("", pictures[2], features)
    cache.put("", pictures[3], np.zeros(21, np.float32))
    assert [cache.get("", picture) is not None for picture in pictures] == [True, False, True, False]


@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3_vl", "cpu"), pytest.param("idefics3", Overlapping, marks=pytest.mark.slow)]
)
def test_requests_keep_their_bits_in_a_crowd_of_like_prompts(open_llm, picture_model, short_turns, family, backend):
    """The first three have the same tokens, so only their pictures tell their cached blocks apart."""
    chats = [ONE, [says(SECOND, "What?")], ONE, [says("Only text.")], [says(draw(50, 20), "and", FIRST)], ONE]
    params = [greedy(8, logprobs=2), greedy(8, logprobs=1, temperature=1.0, seed=0, n=2), beams(2)] * 2
    alone = open_llm(picture_model(family), enable_prefix_caching=False)
    expected = [alone.chat(chat, own)[0] for chat, own in zip(chats, params, strict=True)]
    llm = open_llm(picture_model(family), backend=backend, threads=2, max_num_batched_tokens=19, block_size=4)
    for _ in range(2):
        assert llm.chat(chats, params) == expected
    assert llm.stats().prefix_hit_tokens > 0


def test_a_stream_gains_a_token_between_any_two_layers_of_the_tower(open_llm, smol, short_turns):
    generated = []
    llm = open_llm(smol, extensions=[TowerWatch(lambda: generated.append(llm.stats().generated_tokens))])
    llm.chat([[says("Only text.")], ONE], [greedy(600), greedy(1)])
    assert len(generated) == LAYERS_OF_A_PICTURE
    assert (np.diff(generated) > 0).all()


def test_a_small_picture_does_not_wait_for_another_callers_many(open_llm, smol):
    llm = open_llm(smol, extensions=[watch := TowerWatch(lambda: submitted.wait(60))])
    submitted, layers_at_answer = threading.Event(), []
    many = llm.submit(llm.chat_prompt([says(*[draw(30, 47, seed) for seed in range(8)])]), greedy(1))
    small = llm.chat_prompt([says(url_part(FIRST, detail="low"))])
    handle = llm.submit(small, greedy(1), notify=lambda: layers_at_answer.append(watch.layers))
    submitted.set()
    many.result()
    handle.result()
    assert layers_at_answer[0] < 8 * LAYERS_OF_A_PICTURE


def test_long_requests_give_up_their_places_between_pictures(open_llm, smol, monkeypatch):
    monkeypatch.setattr(picture_queue, "_MAX_STARTED", 1)
    submitted, order = threading.Event(), []
    llm = open_llm(smol, extensions=[TowerWatch(lambda: submitted.wait(60))])
    chats = {"many": [says(*[draw(30, 47, seed) for seed in range(3)])], "small": [says(draw(9, 30))]}
    params = greedy(1, logprobs=1)
    handles = [
        llm.submit(llm.chat_prompt(chat), params, notify=lambda name=name: order.append(name))
        for name, chat in chats.items()
    ]
    submitted.set()
    results = [handle.result() for handle in handles]
    assert order[0] == "small"
    assert results == open_llm(smol).chat(list(chats.values()), params)


def test_a_request_is_cancelled_in_the_middle_of_a_tile(open_llm, smol, short_turns):
    reached, cancelled = threading.Event(), threading.Event()
    llm = open_llm(smol, extensions=[watch := TowerWatch(lambda: (reached.set(), cancelled.wait(60)))])
    llm.warmup()
    llm.generate("Hi", greedy(1))
    free = llm.device.memory_info().free
    handle = llm.submit(llm.chat_prompt(ONE), greedy(5))
    assert reached.wait(60)
    assert llm.stats().waiting == 1
    handle.cancel()
    cancelled.set()
    assert handle.result().outputs[0].finish_reason == "cancelled"
    llm.generate("Hi", greedy(1))
    assert (watch.layers, llm.device.memory_info().free) == (1, free)
    assert llm.chat(ONE, greedy(3, logprobs=1)) == open_llm(smol).chat(ONE, greedy(3, logprobs=1))


def test_a_failure_in_the_tower_ends_only_its_request(open_llm, smol):
    def fail_once():
        if watch.layers == 3:
            raise RuntimeError("a fault")

    llm = open_llm(smol, extensions=[watch := TowerWatch(fail_once)])
    prompts = [llm.chat_prompt(chat) for chat in (ONE, [says(SECOND)], [says("Only text.")])]
    expected = open_llm(smol).generate(prompts, greedy(4, logprobs=1))
    found = llm.generate(prompts, greedy(4, logprobs=1), return_errors=True)
    (failure,) = [one for one, right in zip(found, expected, strict=True) if one != right]
    assert "a fault" in str(failure)
    assert llm.generate(prompts, greedy(4, logprobs=1)) == expected


def test_a_device_that_is_lost_in_the_tower_stops_the_engine(open_llm, smol):
    def lose():
        raise DeviceLostError("gone")

    llm = open_llm(smol, extensions=[TowerWatch(lose)])
    with pytest.raises(DeviceLostError, match="gone"):
        llm.chat(ONE)
    assert isinstance(llm.failure, DeviceLostError)


def test_the_kv_cache_leaves_room_for_the_tower_and_text_comes_first(open_llm, qwen, caplog):
    def with_memory(memory_bytes, **settings):
        backend = limited(None, memory_bytes=memory_bytes)
        return open_llm(qwen, backend=backend, max_num_batched_tokens=32, max_num_seqs=32, **settings)

    def cache_blocks(**settings):
        return with_memory(9_000_000, **settings).stats().total_blocks

    larger = {"mm_processor_kwargs": {"max_pixels": 32768}}
    assert cache_blocks(limit_mm_per_prompt={"image": 0}) > cache_blocks() > cache_blocks(**larger)
    assert with_memory(9_000_000, **larger).chat([says(draw(180, 180))], greedy(1))[0].outputs[0].token_ids

    llm = with_memory(2_900_000)
    assert llm.generate("Hi", greedy(1))[0].outputs[0].token_ids
    assert "pictures are refused, because its vision tower needs" in caplog.text
    with pytest.raises(TokenplaneError, match="its vision tower needs"):
        llm.chat(ONE)
    with pytest.raises(OutOfMemoryError, match="cannot take pictures"):
        with_memory(2_900_000, **larger)
