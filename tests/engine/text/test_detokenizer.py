"""Tokens to text as they come, and stop strings."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny_chat_model
from tests.support.stand_ins import Script
from tests.support.tiny_models import EOS, byte_tokenizer, greedy
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.decoding.output_text import OutputText
from tokenplane_engine.models.loading import open_tokenizer
from tokenplane_engine.text import stop_strings
from tokenplane_engine.text.stop_strings import StopStrings


@pytest.fixture
def say(open_llm):
    """The pieces of a stream in which the model says `text`, a byte a token."""

    def stream(text, **params):
        script = Script([*byte_tokenizer().encode(text, add_special_tokens=False).ids, EOS])
        return list(open_llm(extensions=[script]).stream("hi", SamplingParams(**params)))

    return stream


def test_no_piece_of_a_stop_string_is_streamed(say):
    pieces = say("an EN, an END here", stop="END")
    assert "".join(piece.text for piece in pieces) == "an EN, an "
    assert [piece.finish_reason for piece in pieces] == [None] * 12 + ["stop"]


def test_the_start_of_a_stop_string_is_sent_when_the_output_ends(say):
    assert "".join(piece.text for piece in say("the EN", stop="END")) == "the EN"


def test_an_emoji_split_across_tokens_is_streamed_whole(say):
    assert [piece.text for piece in say("a🙂é")] == ["a", "", "", "", "🙂", "", "é", ""]


def test_pieces_join_to_the_unstreamed_output(open_llm):
    llm, params = open_llm(), greedy(60, temperature=1, seed=1, n=2, logprobs=1)
    pieces = list(llm.stream("hi", params))
    for output in llm.generate("hi", params)[0].outputs:
        own = [piece for piece in pieces if piece.index == output.index]
        assert "".join(piece.text for piece in own) == output.text == byte_tokenizer().decode(output.token_ids)
        assert [token for piece in own for token in piece.token_ids] == output.token_ids
        assert [row for piece in own for row in piece.logprobs] == output.logprobs


@given(st.lists(st.text("abc", max_size=3), max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1))
def test_the_cut_at_a_stop_string_does_not_depend_on_the_split(parts, stops):
    text, filter, sent = "".join(parts), StopStrings(stops), ""
    for part in [*parts, None]:
        if not filter.found:
            sent += filter.push(part or "", finish_reason="length" if part is None else None, may_stop=True)
    cuts = [
        end - len(stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    ]
    assert sent == (text[: cuts[0]] if cuts else text)


def texts_of(tokenizer, tokens, context=(), **params):
    text = OutputText(tokenizer, SamplingParams(**params), context, set())
    return [text.push(token, is_last=False) for token in tokens if not text.finish_reason]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_chat_model.save_model(
        tmp_path_factory.mktemp("model"), tokenizer=tiny_chat_model.make_sentencepiece_tokenizer()
    )


def test_a_sentencepiece_tokenizer_keeps_spaces_and_joins_bytes(folder):
    tokens = [259, 260, 256, 259, 0xC3, 0xA9, 0xC3, 259]
    assert texts_of(open_tokenizer(folder), tokens, [256, 260]) == [" a", "a", "", " a", "", "é", "", "\ufffd a"]


@given(st.lists(st.sampled_from([[256], [258], [259], [260], [0x0A], [0xC3, 0xA9]]), max_size=6))
def test_a_reply_is_what_the_tokenizer_decodes(folder, characters):
    tokens = [token for character in characters for token in character]
    assert "".join(texts_of(open_tokenizer(folder), tokens)) == tiny_chat_model.make_sentencepiece_tokenizer().decode(
        tokens
    )


@pytest.mark.parametrize(("stop", "text"), [("<s>", "a"), ("<s> a", "aa"), ("aa", ""), ("s", "aa a"), ("<s>b", "aa a")])
def test_a_stop_string_sees_a_special_token_only_if_it_names_it(folder, stop, text):
    assert "".join(texts_of(open_tokenizer(folder), [260, 256, 260, 256, 259], stop=stop)) == text


@pytest.mark.parametrize(("least", "text"), [(2, "a"), (3, "aEN b")])
def test_a_stop_string_counts_if_it_ends_after_min_tokens(folder, least, text):
    assert "".join(texts_of(open_tokenizer(folder), b"aEN bEN", stop="EN", min_tokens=least)) == text


@pytest.mark.parametrize("tokens", [[0x80], [0xE2], [*"\ufffd".encode()], [256], [258]], ids=str)
def test_a_long_run_of_odd_tokens_is_streamed_with_fixed_work_for_each(folder, monkeypatch, tokens):
    tokenizer, decoded = open_tokenizer(folder), []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.extend(ids) or type(tokenizer).decode(tokenizer, ids))
    texts = texts_of(tokenizer, tokens * 4000, [260])
    assert max(map(len, texts)) <= 1
    assert len("".join(texts)) >= (0 if tokens == [256] else 3999)
    assert len(decoded) <= 3 * len(texts)


def test_long_stop_strings_take_fixed_work_for_each_character(monkeypatch):
    stops = StopStrings(["a" * 1023 + chr(200 + number) for number in range(8)])
    steps, extend = [], stop_strings._extend
    monkeypatch.setattr(stop_strings, "_extend", lambda *arguments: steps.append(None) or extend(*arguments))
    sent = [stops.push("a", finish_reason=None, may_stop=True) for _ in range(3000)]
    assert (len("".join(sent)), len(steps)) == (3000 - 1023, 8 * 3000)


@pytest.fixture(scope="module")
def drafting(folder):
    speculative = {"method": "draft", "model": folder, "adaptive": False}
    with LLM(folder, backend="cpu", threads=1, speculative=speculative) as llm:
        yield llm


STRATEGIES = [{"temperature": 0}, {"temperature": 2, "n": 3, "seed": 1}, {"beam_width": 3}]
STRATEGIES += [{"temperature": 2, "seed": 2, "grammar": "start: /[aé ]{0,9}/"}]
LIKELY = dict.fromkeys([258, 259, 260, 0xC3, 0xA9, 256], 9)


@settings(max_examples=60)
@given(
    st.integers(0, 255),
    st.sampled_from(STRATEGIES),
    st.lists(st.text("aé ", min_size=1, max_size=3), max_size=2),
    st.integers(0, 6),
)
def test_every_strategy_cuts_its_text_at_the_first_stop(drafting, prompt, strategy, stops, least):
    params = SamplingParams(max_tokens=12, min_tokens=least, stop=stops, logit_bias=LIKELY, logprobs=0, **strategy)
    handle = drafting.submit([260, prompt], params)
    pieces, spelt = list(handle), {256: b"", 257: b"", 258: b" ", 259: b" a", 260: b"a", 261: b'"'}
    for output in handle.result().outputs:
        data = [bytes([token]) if token < 256 else spelt.get(token, b"") for token in output.token_ids]
        *earlier, text = (part.decode(errors="replace") for part in itertools.accumulate([b"", *data]))
        before_armed = earlier[least].removesuffix("\ufffd") if least < len(earlier) else text
        ends = range(len(before_armed) + 1, len(text) + 1)
        matches = [(end, end - len(stop)) for end in ends for stop in stops if text.endswith(stop, 0, end)]
        assert output.text == (text[: min(matches)[1]] if matches else text)
        assert not matches or min(matches)[0] >= len(earlier[-1])
        assert output.finish_reason == ("stop" if matches or output.token_ids[-1] == tiny_chat_model.EOS else "length")
        assert len(output.logprobs) == len(output.token_ids)
        assert "".join(piece.text for piece in pieces if piece.index == output.index) == output.text
