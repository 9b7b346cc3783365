"""What `embed` and `score` take, what they refuse, and how they truncate."""

import numpy as np
import pytest

from tests.support.tiny_encoders import POSITIONS, Oracle, save_decoder_embedder, save_encoder
from tests.support.tiny_models import edit_json
from tokenplane import InvalidInputError

LONG = "a b c d e f g " * 20


def test_one_input_or_many_in_any_form(open_llm, bert):
    llm = open_llm(bert)
    (result,) = llm.embed("abc")
    ids = result.prompt_token_ids
    assert llm.embed(ids) == llm.embed(np.array([ids])) == llm.embed(("abc",)) == [result]
    assert llm.embed([]) == []


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (["a", LONG], {}, "input 1: the prompt is too long: .* max_model_len 80"),
        (["a " * 3_000_000], {}, "input 0: the prompt is too long"),
        ([[5] * (POSITIONS + 1)], {}, "input 0: the prompt is too long"),
        (["a", [5, 9999]], {}, "input 1: token id 9999 is not in the vocabulary"),
        ([[5, 1.5]], {}, "token id 1.5"),
        (["a", []], {}, "input 1: the list of token ids is empty"),
        (["a", None], {}, "input 1: an input is a str or a list of token ids, not None"),
        (["a", "\ud800"], {}, "input 1: the text is not valid Unicode"),
        ("a", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens must be from 3 to 80"),
        ("a", {"truncate_prompt_tokens": 81}, "truncate_prompt_tokens must be from 3 to 80"),
    ],
)
def test_a_bad_input_is_refused_before_any_work(open_llm, bert, inputs, options, cause):
    llm = open_llm(bert)
    with pytest.raises(InvalidInputError, match=cause):
        llm.embed(inputs, **options)
    assert llm.stats().steps == 0


def test_bad_pairs_are_refused(open_llm, reranker):
    llm = open_llm(reranker)
    for query, documents, cause in (
        (["a", "b"], ["c"] * 3, "2 queries but 3 documents"),
        ("a", [[1, 2]], "documents must be a str"),
        ("a", ["b", LONG], "input 1: the prompt is too long"),
    ):
        with pytest.raises(InvalidInputError, match=cause):
            llm.score(query, documents)


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_keeps_the_special_tokens(open_llm, editable_bert, side):
    edit_json(editable_bert / "tokenizer_config.json", truncation_side=side)
    llm, oracle = open_llm(editable_bert), Oracle(editable_bert)
    texts = ["a", LONG, "x" + " " * 70_000 + LONG + " " * 70_000 + "y"]
    for asked, kept in ((-1, POSITIONS), (7, 7)):
        found = [result.prompt_token_ids for result in llm.embed(texts, truncate_prompt_tokens=asked)]
        assert found == oracle.ids(texts, truncation=True, max_length=kept)


def test_a_pair_is_truncated_as_transformers_does(open_llm, reranker):
    llm, oracle = open_llm(reranker), Oracle(reranker, scores=True)
    pairs = [("q " * first, "d " * second) for first in (1, 4, 5, 9, 12) for second in (1, 4, 5, 9, 12)]
    queries, documents = map(list, zip(*pairs, strict=True))
    for kept in (11, 12):
        found = [result.prompt_token_ids for result in llm.score(queries, documents, truncate_prompt_tokens=kept)]
        assert found == oracle.ids(queries, documents, truncation=True, max_length=kept)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_a_text_that_spells_a_control_token_stays_text(open_llm, tmp_path, family):
    oracle = Oracle(save_decoder_embedder(tmp_path) if family == "qwen3" else save_encoder(tmp_path, family))
    (result,) = open_llm(tmp_path).embed("a[SEP]</s><s>b".lower() if family == "xlm-roberta" else "a[SEP]</s><s>b")
    special = oracle.tokenizer.all_special_ids
    assert [id for id in result.prompt_token_ids if id in special] == oracle.ids("")
    text = oracle.tokenizer.decode(result.prompt_token_ids, skip_special_tokens=True)
    assert text.replace(" ", "").lower() == "a[sep]</s><s>b"
