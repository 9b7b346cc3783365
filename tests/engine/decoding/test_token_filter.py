"""`allowed_token_ids` and `bad_words`, against transformers' processors."""

import pytest
import torch

from tests.support.stand_ins import OlderExtension
from tests.support.tiny_chat_model import EOS, make_tokenizer, save_model
from tests.support.tiny_models import oracle
from tokenplane import InvalidInputError
from tokenplane_engine import LLM, SamplingParams

PROMPT = [5, 9, 77]
BAD_WORDS = ["d", "aa", "bb", "cc", "abc", "cab", "bac"]


def spelt(text):
    return make_tokenizer().encode(text, add_special_tokens=False).ids


LETTERS = spelt("abcd")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="cpu", threads=1, kv_cache_dtype="float32") as llm:
        yield llm


def from_transformers(folder, count, beams=1):
    rows = oracle(folder).generate(
        torch.tensor([PROMPT]), max_new_tokens=count, do_sample=False, pad_token_id=EOS, num_beams=beams,
        num_return_sequences=beams, bad_words_ids=list(map(spelt, BAD_WORDS)),
        prefix_allowed_tokens_fn=lambda *_: LETTERS,
    )  # fmt: skip
    return rows[:, len(PROMPT) :].tolist()


def generated(llm, **params):
    return [output.token_ids for output in llm.generate([PROMPT], SamplingParams(**params))[0].outputs]


def test_greedy_output_is_that_of_transformers_on_the_device_on_the_host_and_with_drafts(folder, llm, open_llm):
    expected = from_transformers(folder, 20)
    on_host = open_llm(folder, extensions=[OlderExtension()])
    with_drafts = open_llm(folder, speculative={"method": "ngram", "adaptive": False})
    for engine in (llm, on_host, with_drafts):
        assert generated(engine, max_tokens=20, allowed_token_ids=LETTERS, bad_words=BAD_WORDS) == expected
    assert with_drafts.stats().drafted_tokens > 0
    assert generated(llm, max_tokens=20, allowed_token_ids=LETTERS) != expected


def test_beams_are_those_of_transformers(folder, llm):
    found = generated(llm, max_tokens=6, beam_width=3, allowed_token_ids=LETTERS, bad_words=BAD_WORDS)
    assert found == from_transformers(folder, 6, beams=3)


def test_a_grammar_and_bad_words_both_hold_for_each_output(llm):
    found = generated(llm, n=16, seed=1, temperature=5, grammar="start: /[ab]{2}/", bad_words=["aa", " bb"])
    assert set(map(tuple, found)) == {(*spelt("ab"), EOS), (*spelt("ba"), EOS)}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids must be"),
        ({"allowed_token_ids": [999]}, "allowed_token_ids holds token 999"),
        ({"bad_words": [" "]}, "bad_words must be"),
        ({"allowed_token_ids": spelt("a"), "bad_words": ["aa"]}, "forbid every token"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(llm, params, message):
    with pytest.raises(InvalidInputError, match=message):
        generated(llm, max_tokens=4, **params)
