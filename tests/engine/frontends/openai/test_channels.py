"""Replies in channels, as gpt-oss and Gemma 4 write them, streamed and whole."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.frontends.openai.chat_jobs import QUESTION, allowed_by
from tests.engine.frontends.openai.streams import chat
from tests.support.replies import MARKERS, SIGNS, Speaker, choices, open_service, template_with, tokenizer_of, tool
from tokenplane_engine.frontends.openai.errors import ApiError

HARMONY = template_with("<|channel|> <|message|>") + "{{ reasoning_effort }}<|start|>assistant"
PARAMETERS = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [tool("f", PARAMETERS, strict=False)]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>One. Two.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'
CALLED = [("f", '{"n": 1}')]


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    speaker = Speaker(tmp_path_factory.mktemp("model"), HARMONY, tokenizer_of("harmony"))
    with speaker.service:
        yield speaker


def parts(answer):
    return answer["reasoning"], answer["content"], answer["calls"], answer["finish_reason"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes <b>.<|return|>more", ("One. Two.", "Yes <b>.", [], "stop")),
        (f"{THOUGHT}{CALL}<|call|>more", ("One. Two.", None, CALLED, "tool_calls")),
        (' to=functions.f<|channel|>commentary json<|message|>{"n": 1}<|call|>', (None, None, CALLED, "tool_calls")),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL}", (None, "Wait.", CALLED, "tool_calls")),
        (f"{THOUGHT}{THOUGHT}{FINAL}", ("One. Two.\nOne. Two.", "", [], "stop")),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", ("Hm.", "Yes.", [], "stop")),
        ("<|channel|>commentary to=functions.f<|message|><|call|>", (None, None, [("f", "{}")], "tool_calls")),
        ("<|channel|>analysis to=python code<|message|>1 +<|call|>", (None, None, [("python", "1 +")], "stop")),
        ("No header.", (None, "No header.", [], "stop")),
    ],
    ids=range(9),
)
def test_each_channel_of_harmony_goes_to_its_field(gpt_oss, reply, expected):
    assert parts(chat(gpt_oss, reply, tools=TOOLS)) == expected


def test_a_stop_string_applies_only_to_the_final_channel(gpt_oss):
    answer = chat(gpt_oss, f"{THOUGHT}{FINAL}Yes. No.", stop=[".", "final"])
    assert parts(answer) == ("One. Two.", "Yes", [], "stop")


@settings(max_examples=25)
@given(st.lists(st.sampled_from([*MARKERS["harmony"], THOUGHT, FINAL, CALL, "a", "<"]), max_size=5), st.integers(1, 80))
def test_no_marker_of_harmony_reaches_the_client_wherever_the_reply_ends(gpt_oss, words, max_tokens):
    answer = chat(gpt_oss, "".join(words), tools=TOOLS, max_tokens=max_tokens)
    assert "<|" not in json.dumps(parts(answer))


def test_harmony_is_constrained_only_after_its_reasoning(gpt_oss):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    bad_call = CALL.replace("1", "3")
    cases = [
        ({"tools": TOOLS, "tool_choice": "required"}, [CALL, THOUGHT + CALL], [bad_call, f"{THOUGHT}{FINAL}7"]),
        ({"tools": [tool("f", PARAMETERS)]}, [THOUGHT + CALL, f"{THOUGHT}{FINAL}Hi", FINAL], [THOUGHT + bad_call]),
        ({"response_format": form}, [f"{THOUGHT}{FINAL}7", f"{FINAL}7"], ["7", f"{FINAL}8", THOUGHT, CALL]),
    ]
    for request, good, wrong in cases:
        allowed = allowed_by(gpt_oss.service.llm, **request)
        assert [reply for reply in good + wrong if reply in allowed] == good


def test_a_random_model_makes_a_required_call_in_harmony(tmp_path):
    tokenizer = tokenizer_of("harmony")
    end_of_message = {str(tokenizer.token_to_id("<|end|>")): 6}
    with open_service(tmp_path, HARMONY, tokenizer) as service:
        made = choices(service, tools=TOOLS, tool_choice="required", n=4, logit_bias=end_of_message)
    for choice in made:
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "f")
        assert json.loads(call["function"]["arguments"]) in ({"n": 1}, {"n": 2})


def test_gpt_oss_cannot_be_told_not_to_reason(gpt_oss):
    assert chat(gpt_oss, f"{FINAL}Yes.", reasoning_effort="low")["content"] == "Yes."
    with pytest.raises(ApiError, match="no reasoning_effort none: use low, medium or high"):
        gpt_oss.whole("", reasoning_effort="none")


def test_a_final_message_of_harmony_can_be_continued(gpt_oss):
    body = {"messages": [QUESTION, {"role": "assistant", "content": "It is"}]}
    body["chat_template_kwargs"] = {"continue_final_message": True}
    assert chat(gpt_oss, " warm.<|return|>", **body)["content"] == " warm."
    with pytest.raises(ApiError, match="cannot make a call in a message that is continued"):
        gpt_oss.whole("", tools=TOOLS, tool_choice="required", **body)


def test_gemma_reasons_in_a_channel_and_stops_where_it_awaits_a_result(tmp_path):
    speaker = Speaker(tmp_path, template_with(SIGNS["gemma"] + " <|channel>thought"), tokenizer_of("gemma"))
    thought = "<|channel>thought\nHm.\n<channel|>"
    call = "<|tool_call>call:f{n:1}<tool_call|><|tool_response>invented"
    with speaker.service:
        assert parts(chat(speaker, thought + "Yes.")) == ("Hm.", "Yes.", [], "stop")
        assert parts(chat(speaker, thought + call, tools=TOOLS)) == ("Hm.", None, CALLED, "tool_calls")
