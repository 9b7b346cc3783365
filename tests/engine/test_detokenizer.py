"""Tokens to text as they come, and stop strings."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.stand_ins import Script
from tests.engine.tiny_models import EOS, byte_tokenizer, greedy
from tokenplane_engine import SamplingParams
from tokenplane_engine.text.detokenizer import Detokenizer, StopStrings
from tokenplane_engine.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hello"}]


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
            sent += filter.push(part or "", final=part is None)
    cuts = [
        end - len(stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    ]
    assert sent == (text[: cuts[0]] if cuts else text)


def test_a_sentencepiece_tokenizer_keeps_spaces_and_joins_bytes(tmp_path):
    vocabulary = ["▁one", "▁two", "s", "<0xC3>", "<0xA9>"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(vocabulary)}, [], byte_fallback=True)
    )
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(left=1)]
    )
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    detokenizer = Detokenizer(Tokenizer(tmp_path), [5, 0, 3, 4])
    texts = [detokenizer.push([token], final=False) for token in (1, 2, 5, 0, 3, 4, 3, 4, 1)]
    assert texts == [" two", "s", "", " one", "", "é", "", "é", " two"]
