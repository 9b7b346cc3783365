"""Structured output. A language of a few words can be scored word by word, with no grammar, for an oracle."""

import itertools
import json
import re
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pydantic
import pytest

from tests.support.tiny_chat_model import EOS, VOCAB, make_sentencepiece_tokenizer, make_tokenizer, save_model
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.decoding import grammar as grammar_module
from tokenplane_engine.frontends.cli.app import build_app
from tokenplane_engine.llm import Internals

WORDS = ["cat", "car", "cart", "dog", "do", "é"]
GRAMMAR = "start: " + " | ".join(json.dumps(word) for word in WORDS)
SPELT = {word: [*make_tokenizer().encode(word, add_special_tokens=False).ids, EOS] for word in WORDS}
PROMPT = [5, 9, 77]


class Pet(pydantic.BaseModel, extra="forbid", strict=True):
    name: str = pydantic.Field(max_length=4)
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=1, le=30)
    toys: list[bool] = pydantic.Field(min_length=3, max_length=6)


class Home(pydantic.BaseModel, extra="forbid", strict=True):
    pets: list[Pet] = pydantic.Field(min_length=2, max_length=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="cpu", threads=1) as llm:
        yield llm


def chain(links, nesting):
    """Arrays in arrays, through so many references."""
    definitions = {str(links): {"type": "null"}}
    for link in range(links):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(nesting):
            schema = {"items": schema}
        definitions[str(link)] = schema
    return {"$defs": definitions, "$ref": "#/$defs/0"}


def outputs(llm, prompt=PROMPT, **params):
    return llm.generate([prompt], SamplingParams(**params))[0].outputs


def next_logprobs(llm, tokens):
    return outputs(llm, tokens, max_tokens=1, logprobs=VOCAB)[0].logprobs[0]


@pytest.mark.parametrize("first", range(6))
def test_greedy_takes_the_likeliest_token_that_is_allowed(llm, first):
    expected = []
    while EOS not in expected:
        allowed = {ids[len(expected)] for ids in SPELT.values() if ids[: len(expected)] == expected}
        expected.append(max(allowed, key=next_logprobs(llm, [first, *expected]).get))
    (output,) = outputs(llm, [first], grammar=GRAMMAR, temperature=0)
    assert (output.token_ids, output.finish_reason) == (expected, "stop")
    assert SPELT[output.text] == expected


def test_draws_follow_the_model_among_the_allowed_tokens(llm):
    firsts = sorted({ids[0] for ids in SPELT.values()})
    weights = np.exp([next_logprobs(llm, PROMPT)[token] for token in firsts])
    shares, count = weights / weights.sum(), 600
    drawn = [one.token_ids[0] for one in outputs(llm, grammar=GRAMMAR, temperature=1, n=count, seed=1, max_tokens=1)]
    deviations = [drawn.count(token) for token in firsts] - count * shares
    assert set(drawn) <= set(firsts)
    assert (abs(deviations) < 4 * np.sqrt(count * shares * (1 - shares))).all()


def test_enough_beams_find_every_word_in_the_order_of_its_probability(llm):
    scores = {
        word: sum(next_logprobs(llm, PROMPT + ids[:at])[token] for at, token in enumerate(ids))
        for word, ids in SPELT.items()
    }
    beams = outputs(llm, grammar=GRAMMAR, beam_width=8, length_penalty=0)
    assert [beam.text for beam in beams] == sorted(scores, key=scores.get, reverse=True)
    assert [beam.score for beam in beams] == pytest.approx(sorted(scores.values(), reverse=True), abs=1e-4)


@pytest.mark.parametrize("params", [{"n": 8, "seed": 3, "top_p": 0.9}, {"beam_width": 4}, {"presence_penalty": 1}])
def test_every_output_keeps_to_a_schema(llm, params):
    made = outputs(llm, json_schema=Home.model_json_schema(), **params)
    assert len({Home.model_validate_json(output.text).model_dump_json() for output in made}) == len(made)


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_speculation_changes_no_structured_output(llm, folder, method):
    speculative = {"method": method, "adaptive": False} | ({"model": folder} if method == "draft" else {})
    schema = {"json_schema": Home.model_json_schema()}
    with LLM(folder, backend="cpu", threads=1, speculative=speculative) as guessing:
        for params in ({"temperature": 0}, {"seed": 5, "n": 2}):
            assert outputs(guessing, **schema, **params) == outputs(llm, **schema, **params)
        for output in outputs(guessing, **schema, temperature=1, n=3):  # Guesses drawn at random.
            Home.model_validate_json(output.text)
        assert 0 < guessing.stats().accepted_tokens < guessing.stats().drafted_tokens


def test_a_preempted_output_keeps_its_place_in_the_grammar(llm, folder):
    params = SamplingParams(json_schema=Home.model_json_schema(), seed=2, n=3)
    with LLM(folder, backend="cpu", threads=1, block_size=16, num_blocks=20) as cramped:
        assert cramped.generate([PROMPT], params) == llm.generate([PROMPT], params)
        assert cramped.stats().preemptions


@pytest.mark.parametrize(("least", "length"), [(0, 1), (4, 4), (9, 6)])
def test_min_tokens_holds_while_the_grammar_can_go_on(llm, least, length):
    (output,) = outputs(llm, grammar="start: /[ab]{1,6}/", min_tokens=least, logit_bias={EOS: 100})
    assert re.fullmatch(f"[ab]{{{length}}}", output.text)
    assert output.finish_reason == "stop"


def test_stops_and_max_tokens_cut_a_structured_output(llm):
    grammar = 'start: "one two three"'
    assert outputs(llm, grammar=grammar, stop=" th")[0].text == "one two"
    assert [(one.text, one.finish_reason) for one in outputs(llm, grammar=grammar, max_tokens=3)] == [("one", "length")]


@pytest.mark.parametrize(
    "schema", [chain(19, 100), {"type": "object", "properties": dict.fromkeys(map(str, range(1000)), True)}]
)
def test_a_schema_at_the_limits_runs(llm, schema):
    assert outputs(llm, json_schema=schema, max_tokens=4, min_tokens=4)[0].text


def test_a_vocabulary_with_byte_fallback_spells_what_it_has_no_token_for(tmp_path):
    with LLM(save_model(tmp_path, tokenizer=make_sentencepiece_tokenizer()), backend="cpu", threads=1) as llm:
        (output,) = outputs(llm, "a", json_schema={"const": "é a"})
        assert (
            output.text
            == b"".join(map(Internals.of(llm).tokenizer.token_bytes, output.token_ids[:-1])).decode()
            == '"é a"'
        )


def test_a_special_token_is_in_the_text_only_if_it_is_shown(llm):
    token = make_tokenizer().token_to_id("[ARGS]")
    grammar = f'start: "a" <[{token}]> "b"'
    assert outputs(llm, grammar=grammar)[0].text == "ab"
    assert outputs(llm, grammar=grammar, shown_token_ids=[token])[0].text == "a[ARGS]b"


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "JSON schema cannot be used.*uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "string", "pattern": "("}}, "unclosed group"),
        ({"json_schema": chain(2000, 1)}, "too many references"),
        ({"json_schema": chain(21, 100)}, "too many references"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "1,000 properties"),
        ({"json_schema": {"patternProperties": dict.fromkeys(map(str, range(33)), True)}}, "32 patternProperties"),
        ({"json_schema": {"anyOf": [{"items": {"$ref": "#"}}] * 202}}, "over 200 alternatives"),
        ({"json_schema": {"type": "integer", "multipleOf": 999999937, "minimum": 1}}, "fuel exhausted"),
        ({"json_schema": {"allOf": [{"anyOf": [{"items": {"$ref": "#"}}] * 15}] * 2}}, "over 200 alternatives"),
        ({"json_schema": {"enum": []}}, "Unsatisfiable"),
        ({"json_schema": {"const": "x" * 200_000}}, "at most 131,072 characters"),
        ({"json_schema": {"const": float("nan")}}, "json_schema has NaN at const"),
        ({"json_schema": "{}"}, "json_schema must be a dict"),
        ({"grammar": f"start: %json {json.dumps(chain(2000, 1))}"}, "too many references"),
        ({"grammar": f'start: "%json [" /"/ %json {json.dumps(chain(21, 100))}'}, "too many references"),
        ({"grammar": "start: missing"}, "grammar cannot be used.*missing"),
        ({"grammar": 'start: "\ud800"'}, "Unicode"),
        ({"grammar": GRAMMAR, "json_schema": {}}, "both"),
        ({"grammar": GRAMMAR, "ignore_eos": True}, "ignore_eos cannot be set with grammar"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_work(llm, params, cause):
    before = llm.stats().steps
    with pytest.raises(InvalidInputError, match=cause):
        outputs(llm, **params)
    assert llm.stats().steps == before


def test_a_mask_that_takes_too_long_fails_its_own_request_only(llm, monkeypatch):
    monkeypatch.setattr(grammar_module, "MAX_MASK_SECONDS", -1)
    params = [SamplingParams(grammar=GRAMMAR), SamplingParams(max_tokens=3, ignore_eos=True)]
    slow, other = llm.generate([PROMPT, PROMPT], params, return_errors=True)
    assert "simplify the schema or the grammar" in str(slow)
    assert len(other.outputs[0].token_ids) == 3


def test_masks_that_keep_being_slow_fail_their_own_request(llm, monkeypatch):
    clock = itertools.count(step=0.5)  # Each mask seems to take half a second.
    monkeypatch.setattr("tokenplane_engine.decoding.grammar.time", SimpleNamespace(thread_time=lambda: next(clock)))
    params = [SamplingParams(grammar="start: /a{20}/", max_tokens=tokens) for tokens in (5, 20)]
    short, long = llm.generate([PROMPT, PROMPT], params, return_errors=True)
    assert short.outputs[0].text == "aaaaa"
    assert "keep taking over 25 ms each" in str(long)


def test_a_model_with_no_tokenizer_refuses_a_schema(tmp_path):
    (save_model(tmp_path) / "tokenizer.json").unlink()
    with LLM(tmp_path, backend="cpu", threads=1) as llm, pytest.raises(UnsupportedError, match="a tokenizer"):
        outputs(llm, json_schema={})


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_generate_takes_a_schema_as_text_or_a_file(folder, tmp_path, capsys, encoding):
    schema = json.dumps(Pet.model_json_schema(), indent=2)
    if encoding:
        (path := tmp_path / "pet.json").write_text(schema, encoding, newline="\r\n")
        schema = str(path)
    options = ["--backend", "cpu", "--threads", "1", "--json-schema", schema]
    build_app("generate")(["generate", str(folder), "A pet:", *options], standalone_mode=False)
    assert Pet.model_validate_json(capsys.readouterr().out).age > 0
