"""`/v1/responses`, through OpenAI's client, and against the chat requests that it stands for."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import responses as types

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
from tests.support.batch_files import config, read_records, write_lines
from tokenplane_engine import SamplingParams
from tokenplane_engine.frontends.batch.job import run_job

ROUTE = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "description": "Rain?", "parameters": CITY}
FULL_REPLY = f"<think>Hm é.</think>Wait.{said_call('weather', city='Oslo')}\n{said_call('weather', city='Lima')}"
EVENT_TYPES = {
    kind.model_fields["type"].annotation.__args__[0]: kind for kind in types.ResponseStreamEvent.__origin__.__args__
}


def checked(response):
    types.Response.model_validate_json(json.dumps(response), strict=True)
    return response


def checked_events(server, **body):
    events = named_events(server, ROUTE, body)
    for event in events:
        EVENT_TYPES[event["type"]].model_validate_json(json.dumps(event), strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def respond(speaker, reply, **body):
    speaker.say(reply)
    return checked(speaker.service.submit(ROUTE, {"model": "m", "temperature": 0, "input": "?"} | body).result())


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def test_the_text_and_the_counts_are_the_engines(client, offline):
    settings = {"temperature": 0.9, "top_p": 0.8}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    (expected,) = offline.chat(messages, SamplingParams(max_tokens=20, seed=7, **settings))
    response = client.responses.create(
        model=MODEL, instructions="Be brief.", input="Hello", max_output_tokens=20, extra_body={"seed": 7}, **settings
    )
    checked(response.to_dict())
    assert response.output_text == expected.outputs[0].text
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(expected.prompt_token_ids), 20)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[-1].status == "incomplete"


@pytest.mark.parametrize(
    ("summary", "part", "text"),
    [(None, "content_part", "reasoning_text"), ("auto", "reasoning_summary_part", "reasoning_summary_text")],
)
def test_a_stream_has_openais_events_and_ends_with_the_whole_response(server, client, strings, summary, part, text):
    request = {"input": "?", "tools": [WEATHER], "reasoning": {"summary": summary}}
    strings.say(FULL_REPLY)
    events = checked_events(server, **request)
    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
    expected = f"""created in_progress
        output_item.added {part}.added {text}.delta {text}.done {part}.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done
        {call} {call} completed"""
    assert [name for name, _ in itertools.groupby(e["type"][9:] for e in events)] == expected.split()
    texts = ["".join(e.get("delta", "") for e in events if e.get("output_index") == index) for index in range(4)]
    assert texts == ["Hm é.", "Wait.", '{"city": "Oslo"}', '{"city": "Lima"}']
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert [part["text"] for part in output[0]["summary" if summary else "content"]] == ["Hm é."]

    strings.say(FULL_REPLY)
    whole = checked(client.responses.create(model=MODEL, temperature=0, **request).to_dict())
    assert without_ids(whole["output"]) == without_ids(output)
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": len("Hm é.".encode())}


def test_the_clients_helpers_accumulate_and_parse(client, strings):
    class Weather(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    request = {"model": MODEL, "input": "?", "reasoning": {"effort": "none"}}
    tools = [openai.pydantic_function_tool(Weather)]
    with client.responses.stream(**request, tools=tools, tool_choice={"type": "function", "name": "Weather"}) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == Weather.model_validate_json(snapshots[-1])
    with client.responses.stream(**request, text_format=Weather) as stream:
        assert stream.get_final_response().output_parsed.city in ("Oslo", "Lima")


def test_a_failed_stream_says_so_to_every_client(server, client, strings):
    strings.pull("fail")
    *_, failed, error = checked_events(server, input="?")
    assert (failed["response"]["status"], error["code"]) == ("failed", "server_error")
    strings.pull("fail")
    with pytest.raises(openai.APIError):
        list(client.responses.create(model=MODEL, input="?", stream=True))


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_the_output_sent_back_is_one_turn_of_the_assistant(speaker, kept):
    reasoning = {"summary": "auto"} if kept == "summary" else None
    response = respond(
        speaker, FULL_REPLY, tools=[WEATHER], reasoning=reasoning, include=["reasoning.encrypted_content"]
    )
    thought, text, *calls = response["output"]
    items = [{"type": "reasoning", kept: thought[kept]}, text, *calls]
    items += [{"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"} for call in calls]
    past = [{"id": c["call_id"], "function": {"name": "weather", "arguments": c["arguments"]}} for c in calls]
    messages = [{"role": "assistant", "reasoning_content": "Hm é.", "content": "Wait.", "tool_calls": past}]
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in past]
    expected = chat_prompt(speaker, messages, tools=[CHAT_TOOL])
    assert prompt_of(speaker, ROUTE, {"input": items, "tools": [WEATHER]}) == expected
    assert "Hm é." in expected


def test_the_shape_of_request_that_codex_sends_is_answered(speaker):
    grammar = 'start: "*** " WORD LF\nWORD: /ab/\n%import common.LF'
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": grammar}}
    group = {"type": "namespace", "name": "mcp__met__", "description": "", "tools": [WEATHER | {"strict": False}]}
    parts = [{"type": "input_text", "text": text} for text in "AB"]
    request = {
        "instructions": "Code.",
        "input": [
            {"type": "message", "role": "developer", "content": parts},
            {"type": "message", "role": "user", "content": parts[:1]},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAAA-another-provider's"},
        ],
        "tools": [patch, group, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "include": [],
        "prompt_cache_key": "k",
        "client_metadata": {"x-codex-installation-id": "i"},
    }
    assert prompt_of(speaker, ROUTE, request).endswith("[system|||Code.][system|||A\n\nB][user|||A]")
    (call,) = respond(speaker, said_call("mcp__met__weather", city="Oslo"), tools=[group])["output"]
    assert (call["namespace"], call["name"]) == ("mcp__met__", "weather")
    forced = {"tool_choice": {"type": "custom", "name": "patch"}, "reasoning": {"effort": "none"}}
    response = respond(speaker, "", **request | forced)  # A grammar overrides the script.
    assert response["tools"] == [patch, group]
    (edit,) = response["output"]
    assert (edit["type"], edit["input"]) == ("custom_tool_call", "*** ab\n")

    result = {"type": "custom_tool_call_output", "call_id": "c", "output": parts}
    prompt = prompt_of(speaker, ROUTE, {"input": [call, edit, result]})
    assert '"mcp__met__weather"' in prompt
    assert prompt.endswith('{"name": "patch", "arguments": {"input": "*** ab\\n"}}][tool||c|A\n\nB]')


def test_reasoning_of_earlier_turns_can_be_left_out(speaker):
    old, new = ({"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]} for text in ("o", "n"))
    request = {"input": [old, {"role": "user", "content": "?"}, new], "reasoning": {"context": "current_turn"}}
    assert prompt_of(speaker, ROUTE, request) == "[user|||?][assistant|n||]"


def test_log_probabilities_are_chats_for_the_tokens_of_the_text(speaker):
    reply = "<think>a</think>\n\nbé"
    expected = speaker.whole(reply, logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"][-3:]
    _, message = respond(speaker, reply, include=["message.output_text.logprobs"], top_logprobs=2)["output"]
    assert message["content"][0]["logprobs"] == expected


def test_a_call_that_is_cut_short_is_incomplete(speaker):
    response = respond(speaker, said_call("weather", city="Oslo"), tools=[WEATHER], max_output_tokens=47)
    (call,) = response["output"]
    assert (response["status"], call["status"], call["arguments"]) == ("incomplete", "incomplete", '{"city": "Os')


def user(**part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": {"id": "c"}}, "conversation", "whole conversation"),
        ({"background": True}, "background", "stores no responses"),
        ({"context_management": []}, "context_management", "not a supported"),
        ({"input": []}, "input", "required"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input[0].type", "'item_reference' is not supported"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "required"),
        (user(type="input_file", file_id="f"), "input[0].content[0].type", "'input_file'"),
        (user(type="input_image", image_url="file.png"), "input[0].content[0].image_url", "data: URL"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'web_search'"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "not in tools"),
        ({"text": {"format": {"type": "json_schema", "schema": {"title": "x" * 200_000}}}}, "text.format", "text.f"),
        ({"tools": [WEATHER | {"parameters": {"maximum": 1e999}}], "tool_choice": "none"}, "tools", "Infinity"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(speaker, body, param, words):
    error = refusal(speaker, ROUTE, {"input": "?"} | body)
    assert error.param == param
    assert words in error.message


def test_a_batch_job_answers_responses(model, offline, source, target):
    body = {"model": "tiny", "input": "Hello", "temperature": 0, "max_output_tokens": 8}
    lines = [{"custom_id": "a", "method": "POST", "url": ROUTE, "body": body}]
    run_job(config(model), write_lines(source, lines), target)
    (record,) = read_records(target)
    (expected,) = offline.chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=8, temperature=0))
    assert record["error"] is None
    assert types.Response(**record["response"]["body"]).output_text == expected.outputs[0].text
