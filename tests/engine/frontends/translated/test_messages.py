"""`/v1/messages`, through Anthropic's client, and against the chat requests that it stands for."""

import itertools
import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic import types

from tests.engine.frontends.translated.prompts import (
    CHAT_TOOL,
    CITY,
    MODEL,
    chat_prompt,
    named_events,
    prompt_of,
    refusal,
    said_call,
)
from tests.support.replies import Speaker
from tests.support.tiny_chat_model import CONTEXT
from tokenplane_engine import SamplingParams

ROUTE = "/v1/messages"
WEATHER = {"name": "weather", "description": "Rain?", "input_schema": CITY}
QUESTION = {"role": "user", "content": "?"}
ASK = {"max_tokens": 300, "messages": [QUESTION]}
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}} | ASK
ADAPTIVE = {"thinking": {"type": "adaptive"}}
FULL_REPLY = f"Hm é.</think>Wait.{said_call('weather', city='Oslo')}\n{said_call('weather', city='Lima')}"
EVENT = pydantic.TypeAdapter(types.RawMessageStreamEvent)


@pytest.fixture(scope="module")
def anthropic_client(running):
    server = running[0]
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0, http_client=transport) as client:
        yield client


@pytest.fixture
def client(anthropic_client, server):
    return anthropic_client


def checked(message):
    types.Message.model_validate_json(json.dumps(message), strict=True)
    return message


def respond(speaker, reply, **body):
    speaker.say(reply)
    return checked(speaker.service.submit(ROUTE, {"model": "m", "temperature": 0} | ASK | body).result())


def whole_and_streamed(client, strings, reply, **more):
    """Return the whole message, after checking that the client accumulates the same from a stream."""
    strings.say(reply)
    whole = checked(client.messages.create(**GREEDY | more).to_dict())
    strings.say(reply)
    with client.messages.stream(**GREEDY | more) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(streamed) == essence(types.Message(**whole))
    return whole


def test_the_text_and_the_counts_are_the_engines(client, offline):
    system = "Be brief, " * 8
    messages = [{"role": "system", "content": system}, QUESTION]
    params = SamplingParams(max_tokens=20, temperature=0)
    (expected,) = offline.chat(messages, params, chat_template_kwargs={"enable_thinking": False})
    prompt_tokens = len(expected.prompt_token_ids)
    assert client.messages.count_tokens(model=MODEL, system=system, messages=[QUESTION]).input_tokens == prompt_tokens
    first, second = (client.messages.create(**GREEDY | {"system": system, "max_tokens": 20}) for _ in range(2))
    assert (first.content[0].text, first.stop_reason) == (expected.outputs[0].text, "max_tokens")
    assert (first.usage.input_tokens, first.usage.output_tokens) == (prompt_tokens, 20)
    assert 0 < second.usage.cache_read_input_tokens == prompt_tokens - second.usage.input_tokens
    assert first._request_id != second._request_id


def test_thinking_text_and_calls_are_blocks(server, client, strings):
    message = whole_and_streamed(client, strings, FULL_REPLY, tools=[WEATHER], **ADAPTIVE)
    thinking, text, *calls = message["content"]
    assert (thinking["thinking"], text["text"], message["stop_reason"]) == ("Hm é.", "Wait.", "tool_use")
    assert [(call["name"], call["input"]["city"]) for call in calls] == [("weather", "Oslo"), ("weather", "Lima")]

    strings.say(FULL_REPLY)
    events = named_events(server, f"{ROUTE}?beta=true", ASK | ADAPTIVE | {"tools": [WEATHER]})
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    expected = ["message_start", *block * 4, "message_delta", "message_stop"]
    assert [name for name, _ in itertools.groupby(event["type"] for event in events)] == expected
    assert events[0]["message"]["usage"]["input_tokens"] == events[-2]["usage"]["input_tokens"]


def test_the_stop_sequence_that_matched_is_named(client, strings):
    message = whole_and_streamed(client, strings, "one, two; three.", stop_sequences=[".", "; "])
    assert message["content"] == [{"type": "text", "text": "one, two"}]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "; ")
    message = whole_and_streamed(client, strings, "one", stop_sequences=["."])
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


def test_arguments_that_go_wrong_or_are_cut_do_not_break_the_client(client, strings):
    wrong = whole_and_streamed(client, strings, said_call("weather", a=1, b=2).replace("2", "@"), tools=[WEATHER])
    assert list(wrong["content"][0]["input"]) == ["INVALID_JSON"]
    cut = whole_and_streamed(client, strings, said_call("weather", a=1, b="x" * 50), tools=[WEATHER], max_tokens=60)
    assert (cut["content"][0]["input"], cut["stop_reason"]) == ({"a": 1}, "max_tokens")


def test_an_eager_tool_gets_its_arguments_as_they_are_written(client, strings):
    strings.say(said_call("weather", city="Oslo"))
    with client.messages.stream(**GREEDY, tools=[WEATHER | {"eager_input_streaming": True}]) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
    assert "".join(pieces) == '{"city": "Oslo"}'
    assert max(map(len, pieces)) < len("".join(pieces))


def test_a_random_model_is_held_to_a_schema_and_to_a_tool(client):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    assert client.messages.parse(**GREEDY, output_format=Place).parsed_output.city in ("Oslo", "Lima")
    tools = [WEATHER | {"input_schema": CITY | {"additionalProperties": False}}]
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        (call,) = client.messages.create(**GREEDY, tools=tools, tool_choice=choice).content
        assert Place(**call.input).city in ("Oslo", "Lima")


def test_errors_have_anthropics_shape(server, client, strings):
    long = [{"role": "user", "content": "x" * 2000}]
    tokens = client.messages.count_tokens(model=MODEL, messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError) as too_long:
        client.messages.create(**GREEDY | {"messages": long})
    assert too_long.value.body["error"]["message"] == f"prompt is too long: {tokens} tokens > {CONTEXT - 1} maximum"
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        client.with_options(api_key="wrong").messages.create(**GREEDY)
    with pytest.raises(anthropic.NotFoundError) as wrong_model:
        client.messages.create(**GREEDY | {"model": "other"})
    strings.pull("fail")
    with pytest.raises(anthropic.APIStatusError) as failed:
        list(client.messages.create(**GREEDY, stream=True))
    kinds = [types.ErrorResponse(**e.value.body).error.type for e in (too_long, wrong_key, wrong_model, failed)]
    assert kinds == ["invalid_request_error", "authentication_error", "not_found_error", "api_error"]


def test_a_full_context_is_told_apart_from_max_tokens(speaker):
    message = respond(speaker, "y" * 100, messages=[{"role": "user", "content": "x" * 980}], max_tokens=32000)
    assert message["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_content_sent_back_is_one_turn_of_the_assistant(speaker, display):
    thinking = {"type": "adaptive", "display": display}
    content = respond(speaker, f"<think>{FULL_REPLY}", tools=[WEATHER], thinking=thinking)["content"]
    assert content[0]["thinking"] == ("" if display == "omitted" else "Hm é.")
    first, second = (call["id"] for call in content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "text", "text": "Go on."},
        {"type": "tool_result", "tool_use_id": second, "content": "No data", "is_error": True},
    ]
    turns = [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    past = [{"id": call["id"], "function": {"name": "weather", "arguments": call["input"]}} for call in content[2:]]
    messages = [
        {"role": "assistant", "reasoning_content": "Hm é.", "content": "Wait.", "tool_calls": past},
        {"role": "tool", "tool_call_id": first, "content": "Rain"},
        {"role": "tool", "tool_call_id": second, "content": "The tool failed.\n\nNo data"},
        {"role": "user", "content": "Go on."},
    ]
    expected = chat_prompt(speaker, messages, tools=[CHAT_TOOL], reasoning_effort="none")
    assert prompt_of(speaker, ROUTE, ASK | {"messages": turns, "tools": [WEATHER]}) == expected


def test_a_final_assistant_message_is_continued(speaker):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    assert prompt_of(speaker, ROUTE, ASK | {"messages": messages}) == "[user|||?][assistant|||It is"
    assert respond(speaker, " so.", messages=messages)["content"] == [{"type": "text", "text": " so."}]
    assert "It is][user|||]" in prompt_of(speaker, ROUTE, ASK | {"messages": [*messages, QUESTION | {"content": []}]})


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ({"output_config": {"effort": "high"}}, "none<think></think>"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
        (ADAPTIVE | {"output_config": {"effort": "medium"}}, "medium"),
        (ADAPTIVE | {"output_config": {"effort": "max"}}, "high"),
    ],
)
def test_thinking_sets_the_templates_switches(speaker, body, ending):
    assert prompt_of(speaker, ROUTE, ASK | body) == f"[user|||?]{ending}"


CACHED = {"cache_control": {"type": "ephemeral"}}
CLAUDE_CODE = {
    "max_tokens": 32000,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1;"},
        {"type": "text", "text": "A"} | CACHED,
        {"type": "text", "text": "B"} | CACHED,
    ],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "C"}, {"type": "text", "text": "D"} | CACHED]},
        {"role": "system", "content": "E"},
    ],
    "metadata": {"user_id": "u"},
    "thinking": {"type": "adaptive"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}


def test_the_shape_of_request_that_claude_code_sends_is_answered(speaker):
    assert prompt_of(speaker, ROUTE, CLAUDE_CODE) == "[system|||A\n\nB][user|||C\n\nD][system|||E]high"


def test_a_model_that_cannot_reason_and_takes_one_system_message_answers_claude_code(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role != 'system' or loop.first %}[{{ m.content }}]{% endif %}{% endfor %}"
    )
    speaker = Speaker(tmp_path, template)
    with speaker.service:
        assert prompt_of(speaker, ROUTE, CLAUDE_CODE) == "[A\n\nB][C\n\nD\n\nE]"
        with_tool = ASK | {"tools": [{"name": "clock", "input_schema": {"type": "object"}}]}
        assert 'in the Messages API, "any"' in refusal(speaker, ROUTE, with_tool).message


def test_a_model_that_always_reasons_shows_no_thinking_unless_asked(tmp_path):
    speaker = Speaker(tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}<think>")
    with speaker.service:
        message = respond(speaker, "Hm.</think>Yes.")
    assert message["content"] == [{"type": "text", "text": "Yes."}]
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 3}


def user(**block):
    return {"messages": [{"role": "user", "content": [block]}]}


def test_a_document_of_plain_text_is_shown_with_its_title(speaker):
    body = user(type="document", title="T", source={"type": "text", "media_type": "text/plain", "data": "D"})
    assert prompt_of(speaker, ROUTE, ASK | body).startswith("[user|||T\nD]")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"mcp_servers": []}, "'mcp_servers' is not a supported"),
        ({"output_config": {"task_budget": {}}}, "output_config.task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0] is not"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences: "),
        (user(type="image", source={"type": "url", "url": "x"}), "messages[0].content[0].source.type: 'url' is not"),
        (user(type="document", source={"type": "base64", "media_type": "application/pdf", "data": ""}), "plain text"),
        (user(type="tool_use", id="a", name="b"), "the user role cannot have a block of type tool_use"),
        ({"messages": [{"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "b"}]}]}, "result"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(speaker, body, words):
    assert words in refusal(speaker, ROUTE, ASK | body).message
