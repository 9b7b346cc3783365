"""Prompts given as embeddings, and Qwen3-VL's language model fed from transformers' vision tower."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.beams import beams
from tests.support.stand_ins import Rigid
from tests.support.tiny_models import (
    HYBRIDS,
    SIZES,
    greedy,
    oracle,
    save_random,
    tokens_of,
)
from tests.support.tiny_vision_model import (
    HIDDEN,
    IMAGE_TOKENS,
    PAD,
    SIZE,
    TOWER,
    embedded_prompt,
    every_logprob,
    expected_logprobs,
    scene,
)
from tokenplane import TokenplaneError
from tokenplane_engine import Prompt, SamplingParams


@pytest.mark.parametrize("backend", ["cpu", "reference", Rigid])
def test_two_pictures_match_transformers_at_every_position_of_the_prompt_and_the_output(open_llm, vl, model, backend):
    ids, pixels, grid = scene(0, (4, 6), (3, 5), tail=7)  # Its last token is a chunk by itself.
    llm = open_llm(vl, backend=backend, kv_cache_dtype="float32", max_num_batched_tokens=64, fallback=False)
    new, found = every_logprob(llm, embedded_prompt(model.model, [*ids, 1], pixels, grid), 10)
    assert len(ids) == 64
    np.testing.assert_allclose(found, expected_logprobs(model, [*ids, 1, *new[:-1]], pixels, grid), atol=2e-4)


def test_a_hybrid_takes_a_picture_too(open_llm, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    text = SIZES | HYBRIDS["qwen3_5_text"] | {"vocab_size": SIZE, "rope_parameters": rope}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=TOWER, **IMAGE_TOKENS)
    save_random(model := transformers.Qwen3_5ForConditionalGeneration(config).eval(), tmp_path)
    ids, pixels, grid = scene(0, (2, 5))
    is_image = torch.tensor([ids]) == PAD
    prompt = Prompt(
        token_ids=ids,
        embeddings=model.model.visual(pixels, grid_thw=grid).pooler_output.detach(),
        embedding_mask=is_image[0],
        positions=model.model.get_rope_index(torch.tensor([ids]), is_image.int(), grid)[0][:, 0],
    )
    new, found = every_logprob(open_llm(tmp_path, kv_cache_dtype="float32"), prompt, 6)
    np.testing.assert_allclose(found, expected_logprobs(model, ids + new[:-1], pixels, grid), atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 9, "max_num_seqs": 9, "block_size": 4, "num_blocks": 24, "trace": "all"},
        {"speculative": {"method": "ngram", "adaptive": False}, "block_size": 8},
    ],
    ids=str,
)
def test_pictures_and_texts_share_steps_and_pages_and_keep_their_bits(open_llm, vl, model, settings):
    ids, pixels, grid = scene(1, (3, 4))
    same_tokens = [embedded_prompt(model.model, ids, own, grid) for own in (pixels, -pixels, pixels)]
    prompts = [*same_tokens, ids, [1, 2, 3] * 8, embedded_prompt(model.model, *scene(2, (5, 2)))]
    params = [greedy(20, logprobs=1), greedy(20, temperature=1.0, seed=0, n=2), beams(2)] * 2
    alone = open_llm(vl, enable_prefix_caching=False)
    expected = [alone.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    llm = open_llm(vl, **settings)
    for _ in range(2):
        assert llm.generate(prompts, params) == expected
    assert llm.stats().prefix_hit_tokens > 0
    assert llm.stats().drafted_tokens if "speculative" in settings else llm.stats().preemptions


def test_a_warm_up_covers_the_steps_of_a_picture(open_llm, vl, model):
    llm = open_llm(vl, backend=Rigid, trace="all")
    llm.generate(embedded_prompt(model.model, *scene(0, (3, 3))), greedy(4))
    assert (llm.stats().trace_replays, llm.stats().trace_misses) == (4, 0)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize("backend", ["cpu", Rigid])
def test_any_model_takes_a_whole_prompt_as_embeddings(open_llm, tiny, backend):
    model, rows = oracle(tiny), torch.randn(23, HIDDEN, generator=torch.Generator().manual_seed(0))
    more = {"do_sample": False, "max_new_tokens": 9, "min_new_tokens": 9, "repetition_penalty": 3.0}
    expected = model.generate(inputs_embeds=rows[None], **more).tolist()
    params = SamplingParams(temperature=0, max_tokens=9, min_tokens=9, repetition_penalty=3.0)
    assert tokens_of(open_llm(backend=backend).generate(Prompt(embeddings=rows), params)) == expected


def test_the_placeholders_of_a_prompt_with_no_tokens_are_not_penalised(open_llm):
    llm, prompt = open_llm(), Prompt(embeddings=np.ones((3, HIDDEN)))
    for penalty in (1e-6, 1e6):  # One of them would make token 0 the likeliest, or the other one would bury it.
        for bias in (0.0, 20.0):
            params = [greedy(1, repetition_penalty=own, logit_bias={0: bias}) for own in (1, penalty)]
            plain, penalised = llm.generate([prompt] * 2, params)
            assert plain == penalised


ROWS = np.zeros((3, HIDDEN))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"embeddings": np.zeros((3, 5))}, r"embeddings must have shape \[3, 96\]"),
        ({"embeddings": np.zeros((0, HIDDEN))}, "empty"),
        ({"embeddings": np.zeros((700, HIDDEN))}, "too long"),
        ({"embeddings": ROWS + np.nan}, "finite"),
        ({"embeddings": ROWS + 1e300}, "finite"),
        ({"embeddings": "rows"}, "embeddings must be an array"),
        ({"embeddings": [[1], [1, 2]]}, "embeddings is not an array"),
        ({"embeddings": ROWS, "token_ids": [1, 2]}, "embeddings must have shape"),
        ({"embeddings": ROWS, "embedding_mask": [True] * 3}, "needs text or token_ids"),
        ({"embeddings": ROWS, "token_ids": [1] * 4, "embedding_mask": [True] * 3}, "embedding_mask must have shape"),
        ({"embeddings": ROWS, "token_ids": [1] * 3, "embedding_mask": [0, 1, 2]}, "array of bool"),
        ({"embeddings": ROWS, "deepstack": [ROWS] * 3}, "takes 2"),
        ({"embeddings": ROWS, "deepstack": [ROWS[:2]]}, "deepstack must have shape"),
        ({"embeddings": ROWS, "positions": [0, 1, 2]}, "positions must have shape"),
        ({"embeddings": ROWS, "positions": [[0, 1, 3]] * 3}, "from 0 to 2"),
        ({"token_ids": [1], "positions": [[0]] * 3}, "positions needs embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_embeddings_are_named(open_llm, vl, given, named):
    with pytest.raises(TokenplaneError, match=named):
        open_llm(vl).generate(Prompt(**given), greedy(1))


def test_what_a_model_or_a_prompt_lacks_is_refused(open_llm):
    with pytest.raises(TokenplaneError, match="one axis"):
        open_llm().generate(Prompt(embeddings=ROWS, positions=[[0, 1, 2]] * 3))
    with pytest.raises(TokenplaneError, match="prompt_logprobs needs"):
        open_llm().generate(Prompt(embeddings=ROWS), greedy(1, prompt_logprobs=0))
