"""Stops, reasoning, calls, log-probabilities and text agree with each other, streamed or not."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.frontends.openai.streams import chat
from tests.support.replies import SIGNS, TEXT, Speaker, template_with, tool, xml
from tests.support.tiny_chat_model import EOS, TEMPLATE, make_sentencepiece_tokenizer, make_tokenizer
from tokenplane_engine import SamplingParams
from tokenplane_engine.frontends.openai.chat import ChatJob
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.schema import ChatBody, parse_json, read_body
from tokenplane_engine.llm import Internals

SAVE = {"type": "object", "properties": {"path": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
TOOLS = [tool("save", SAVE, strict=False)]
CALL = '<tool_call>\n{"name": "save", "arguments": {"path": "a. b"}}\n</tool_call>'
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
QUESTION = {"role": "user", "content": "?"}


def speaker_fixture(template, make=make_tokenizer):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        speaker = Speaker(tmp_path_factory.mktemp("model"), template, make())
        with speaker.service:
            yield speaker

    return fixture


hermes = speaker_fixture(TEMPLATE)
qwen3_5 = speaker_fixture(template_with(SIGNS["xml"]) + "<think>\n")
sentencepiece = speaker_fixture("{% for m in messages %}{{ m.content }}{% endfor %}", make_sentencepiece_tokenizer)


def complete(speaker, reply, **body):
    """Return the one choice, after checking that its stream joins to the same."""
    (choice,) = speaker.whole(reply, TEXT, **body)["choices"]
    deltas = [chunk["choices"][0] for chunk in speaker.chunks(reply, TEXT, **body)]
    assert "".join(delta["text"] for delta in deltas) == choice["text"]
    for key, values in (choice["logprobs"] or {}).items():
        assert [value for delta in deltas for value in delta["logprobs"][key]] == values
    return choice


def test_a_stop_string_applies_to_the_answer_and_not_to_the_reasoning(hermes):
    reply = "One. Two.</think>\n\nYes. No."
    answer = chat(hermes, reply, stop=[".", "\n"], logprobs=True, **THINKING)
    assert (answer["reasoning"], answer["content"], answer["finish_reason"]) == ("One. Two.", "Yes", "stop")
    assert b"".join(answer["tokens"]) == b"One. Two.</think>\n\nYes"
    assert hermes.whole(reply, stop=".", **THINKING)["usage"]["completion_tokens"] == 16


def test_a_stop_string_does_not_cut_a_call(hermes):
    answer = chat(hermes, f"Wait\n{CALL}\nObservation: x", tools=TOOLS, stop=[".", "\n", "</tool_call>"])
    assert (answer["content"], answer["calls"]) == ("Wait", [("save", '{"path": "a. b"}')])
    assert answer["finish_reason"] == "tool_calls"


def test_a_stop_string_ends_endless_line_breaks_where_a_call_might_follow(hermes):
    response = hermes.whole("a" + "\n" * 500, tools=TOOLS, stop="\n\n")
    assert response["choices"][0]["message"]["content"] == "a"
    assert response["usage"]["completion_tokens"] < 50


@pytest.mark.parametrize("body", [{}, {"tools": TOOLS}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_a_special_token_can_be_a_stop_string(hermes, body):
    assert chat(hermes, "a[ARGS]b<s>c", stop=["<s>", "RG"], **body)["content"] == "ab"


def test_a_call_ends_reasoning_that_was_never_closed(qwen3_5):
    path = r'"C:\temp\new"'
    answer = chat(qwen3_5, "I should save it.\n" + xml("save", path=path), tools=TOOLS)
    assert (answer["reasoning"], answer["content"]) == ("I should save it.", None)
    assert (answer["calls"], answer["finish_reason"]) == ([("save", json.dumps({"path": path}))], "tool_calls")


@pytest.mark.parametrize(("max_tokens", "calls"), [(1, []), (12, []), (44, [("save", '{"path": "a.')])])
def test_a_call_that_max_tokens_cuts_short_leaves_no_markup(hermes, max_tokens, calls):
    answer = chat(hermes, CALL, tools=TOOLS, max_tokens=max_tokens)
    assert (answer["content"] or "", answer["finish_reason"]) == ("", "length")
    assert answer["calls"] == calls


def test_a_long_call_streams_its_arguments(hermes):
    reply = CALL.replace("a. b", "word " * 60)
    deltas = [chunk["choices"][0]["delta"] for chunk in hermes.chunks(reply, tools=TOOLS)]
    first, *others = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert (first["type"], first["function"]["name"], first["id"][:5]) == ("function", "save", "call_")
    assert len(others) > 300
    assert all(call.keys() == {"index", "function"} and call["function"].keys() == {"arguments"} for call in others)
    assert chat(hermes, reply, tools=TOOLS)["calls"] == [("save", json.dumps({"path": "word " * 60}))]


WORDS = st.sampled_from([*"ab \né🙂\ufffd", "<s>", "<think>", "</think>", "<tool_call>", CALL])
STOPS = st.lists(st.sampled_from(["a", "ab", "b\n", "é", " 🙂", "<s>", "path", "think"]), max_size=2)


@settings(max_examples=60)
@given(st.lists(WORDS, max_size=7), STOPS, st.integers(1, 90), st.booleans())
def test_any_chat_stream_joins_to_its_whole_reply(hermes, words, stops, max_tokens, is_thinking):
    body = {"tools": TOOLS, "stop": stops, "max_tokens": max_tokens, "logprobs": True}
    answer = chat(hermes, "".join(words), **body, **THINKING if is_thinking else {})
    spelt = b"".join(answer["tokens"]).decode(errors="replace")
    assert "".join(words).replace("<s>", "").startswith(spelt.removesuffix("\ufffd"))
    if not answer["calls"]:
        assert not any(stop in answer["content"] for stop in stops)
        assert answer["content"] in spelt


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*b"ab\xc3\xa9\xf0\x9f", 256, 258, 259, 260]), max_size=9), STOPS, st.integers(1, 9))
def test_the_tokens_of_log_probabilities_spell_the_text(sentencepiece, ids, stops, max_tokens):
    body = {"stop": stops, "max_tokens": max_tokens}
    answer = chat(sentencepiece, ids, logprobs=True, **body)
    assert b"".join(answer["tokens"]).decode(errors="replace") == answer["content"]
    choice = complete(sentencepiece, ids, logprobs=1, **body)
    for token, offset in zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset - len("?"))


def test_a_sentencepiece_reply_starts_with_no_space_and_a_completion_keeps_it(sentencepiece):
    ids = [make_sentencepiece_tokenizer().token_to_id("▁a")] * 2
    answer = chat(sentencepiece, ids, logprobs=True)
    assert (answer["content"], answer["tokens"]) == ("a a", [b"a", b" a"])
    assert complete(sentencepiece, ids)["text"] == " a a"
    continued = {"messages": [{"role": "assistant", "content": "b"}]}
    continued["chat_template_kwargs"] = {"continue_final_message": True}
    assert chat(sentencepiece, ids, **continued)["content"] == " a a"

    llm, greedy = sentencepiece.service.llm, SamplingParams(temperature=0)
    sentencepiece.say(ids)
    assert llm.chat([QUESTION], greedy)[0].outputs[0].text == "a a"
    sentencepiece.say(ids)
    assert [piece.text for piece in llm.stream(llm.chat_prompt([QUESTION]), greedy)] == ["a", " a", ""]


@pytest.mark.parametrize(("reply", "more"), [("", {}), ("x", {"stop": "x"}), ([7], {"stop_token_ids": [7]})])
def test_an_echo_has_an_entry_for_the_token_that_ends_it(hermes, reply, more):
    """This is lm-eval's request, and it drops the last entry unseen."""
    ids = make_tokenizer().encode("Paris").ids
    choice = complete(hermes, reply, prompt=[ids], echo=True, logprobs=1, max_tokens=1, **more)
    hermes.say([EOS])
    (scored,) = hermes.service.llm.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0))
    expected = [entry[token] for token, entry in zip(ids[1:], scored.prompt_logprobs[1:], strict=True)]
    assert choice["logprobs"]["token_logprobs"][1:-1] == expected
    assert (choice["text"], choice["finish_reason"]) == ("<s>Paris", "stop")
    assert choice["logprobs"]["text_offset"][-1] == len("<s>Paris")


def prompt_of(speaker, **body):
    """The text that the model is given."""
    inner = Internals.of(speaker.service.llm)
    checked = read_body(ChatBody, {"model": "m", "messages": [QUESTION]} | body)
    return ChatJob(checked, inner.tokenizer, inner.chat_template).prompts[0].text


def test_the_older_functions_are_answered_in_their_own_shape(hermes):
    functions = [{"name": "save", "parameters": SAVE}]
    answer = chat(hermes, CALL + CALL, functions=functions, function_call="auto")
    assert (answer["calls"], answer["finish_reason"]) == ([("save", '{"path": "a. b"}')], "function_call")
    assert "tool_calls" not in hermes.whole(CALL, functions=functions)["choices"][0]["message"]
    assert prompt_of(hermes, functions=functions) == prompt_of(hermes, tools=TOOLS)
    assert prompt_of(hermes, functions=functions, function_call="none") == prompt_of(hermes)
    forced = {"function_call": {"name": "g"}, "chat_template_kwargs": {"enable_thinking": False}}
    assert chat(hermes, "", functions=[*functions, {"name": "g"}], **forced)["calls"] == [("g", "{}")]


def test_a_custom_tool_gets_text(hermes):
    tools = [{"type": "custom", "custom": {"name": "save"}}]
    reply = CALL.replace('"path": "a. b"', r'"input": "a\nb"')
    (call,) = hermes.whole(reply, tools=tools)["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "save", "input": "a\nb"})
    deltas = [chunk["choices"][0]["delta"] for chunk in hermes.chunks(reply, tools=tools)]
    assert "".join(part["custom"]["input"] for delta in deltas for part in delta.get("tool_calls", ())) == "a\nb"
    assert reply in prompt_of(hermes, messages=[{"role": "assistant", "tool_calls": [call]}])

    tools[0]["custom"]["format"] = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "x|y"}}
    forced = {"tool_choice": tools[0], "chat_template_kwargs": {"enable_thinking": False}}
    (call,) = hermes.whole("", tools=tools, **forced)["choices"][0]["message"]["tool_calls"]
    assert call["custom"]["input"] in ("x", "y")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, "assistant: No.\n"),
        ({"role": "assistant", "content": None, "refusal": "No."}, "assistant: No.\n"),
        ({"role": "assistant", "content": [], "tool_calls": None, "audio": None}, "assistant: \n"),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": '{"a":1}'}}, '"arguments": {"a": 1}'),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{oops"}}]}, '"{oops"'),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[1]"}}]}, '"[1]"'),
        ({"role": "function", "name": "f", "content": "Rain"}, "tool: Rain\n"),
        ({"role": "function", "name": "f", "content": None}, "tool: \n"),
    ],
)
def test_each_message_of_the_specification_reaches_the_template(hermes, message, shown):
    assert shown in prompt_of(hermes, messages=[QUESTION, message, QUESTION], verbosity="low")


def test_a_number_that_json_lacks_is_named(hermes):
    with pytest.raises(ApiError, match="NaN at response_format/json_schema/schema/enum/1"):
        parse_json('{"response_format": {"json_schema": {"schema": {"enum": [1, NaN]}}}}')
    with pytest.raises(ApiError, match="tools has Infinity at 0/maximum"):
        hermes.whole("", tools=[tool("f", parse_json('{"maximum": 1e999}'))])
    assert parse_json('["NaN"]') == ["NaN"]


BY_COMMAND = """{% set ns = namespace(enable_thinking=true) %}{% for m in messages %}
{% if "/no_think" in m.content %}{% set ns.enable_thinking = false %}{% endif %}
{{ m.content.replace("/no_think", "").strip() }}{% endfor %}<think>{{ "" if ns.enable_thinking else "</think>" }}"""
"""As Nemotron Nano 2's does, it sets the variable itself."""


@pytest.mark.parametrize(
    ("template", "off", "on"),
    [
        (BY_COMMAND, "?<think></think>", "?<think>"),
        ("?{% if not enable_thinking %}<think></think>{% endif %}", "?<think></think>", "?"),
        ("?{% if enable_thinking %}<think>{% endif %}", "?", "?<think>"),
        ("?<think>{% if not thinking %}</think>{% endif %}", "?<think></think>", "?<think>"),
        ("?<think>{# enable_thinking #}", None, "?<think>"),
        ("?{# <think> reasoning_effort #}", None, "?"),
        ("?<think></think>", "?<think></think>", None),
        ("?{# enable_thinking #}", "?", None),
    ],
    ids=range(8),
)
def test_a_reasoning_effort_is_met_by_what_the_template_renders_or_refused(tmp_path, template, off, on):
    speaker = Speaker(tmp_path, template)
    with speaker.service:
        for effort, expected in (("none", off), ("high", on)):
            if expected:
                assert prompt_of(speaker, reasoning_effort=effort) == expected
            else:
                with pytest.raises(ApiError, match=f"no switch for reasoning_effort {effort}"):
                    speaker.whole("", reasoning_effort=effort)


def test_a_message_that_is_continued_inside_its_reasoning_goes_on_reasoning(hermes):
    body = {"messages": [QUESTION, {"role": "assistant", "content": "<think>\nSo"}]}
    answer = chat(hermes, ", yes.</think>Yes.", chat_template_kwargs={"continue_final_message": True}, **body)
    assert (answer["reasoning"], answer["content"]) == (", yes.", "Yes.")
    assert chat(hermes, "Yes.", messages=[{"role": "user", "content": "<think>"}])["content"] == "Yes."
