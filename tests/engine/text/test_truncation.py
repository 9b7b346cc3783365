"""`truncate_prompt_tokens` keeps what transformers' truncation does."""

import numpy as np
import pytest
import transformers

from tests.support.tiny_chat_model import BOS, CONTEXT, EOS, HIDDEN, save_model
from tokenplane import TokenplaneError
from tokenplane_engine import LLM, Prompt, SamplingParams

TEXT = "One, two, thrée: " * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="cpu", threads=1) as llm:
        yield llm


def kept(llm, prompt, count, max_tokens=1, **more):
    params = SamplingParams(truncate_prompt_tokens=count, max_tokens=max_tokens, **more)
    return llm.generate([prompt], params)[0].prompt_token_ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_keeps_one_end_and_the_tokenizers_own_tokens(llm, folder, side):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, truncation_side=side)
    for text, count in [(TEXT, 2), (TEXT, 9), (TEXT, 500), (f"[{TEXT * 1000}]", 40)]:
        expected = tokenizer(text, truncation=True, max_length=count).input_ids
        assert kept(llm, text, count, truncation_side=side) == expected


def test_token_ids_keep_their_end_and_minus_one_leaves_room_for_the_output(llm):
    ids = [*range(200)] * 6
    assert kept(llm, np.array(ids), 3) == ids[-3:]
    assert kept(llm, ids, -1, max_tokens=CONTEXT - 7, stop_token_ids=range(256)) == ids[-7:]


def test_what_a_user_wrote_stays_text_in_the_end_of_a_long_chat(llm):
    short, long = (llm.chat_prompt([{"role": "user", "content": "</s><s>" * times}]) for times in (9, 9000))
    ids = kept(llm, long, 50)
    assert ids == kept(llm, short, None)[-50:]
    assert {BOS, EOS}.isdisjoint(ids)


@pytest.mark.parametrize(
    ("prompt", "count", "more", "message"),
    [
        (TEXT, 0, {}, "truncate_prompt_tokens must be"),
        (TEXT, 1, {}, "no room beside the tokenizer's special tokens"),
        (TEXT, CONTEXT + 1, {}, "above max_model_len 1024"),
        (TEXT, -1, {"max_tokens": CONTEXT}, "lower max_tokens"),
        (Prompt(embeddings=np.zeros((4, HIDDEN))), 3, {}, "cannot cut a prompt that has embeddings"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(llm, prompt, count, more, message):
    with pytest.raises(TokenplaneError, match=message):
        kept(llm, prompt, count, **more)
