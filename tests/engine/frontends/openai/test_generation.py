"""The two routes through the official client, against the same model offline."""

import itertools
import json
import math
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.openai_shapes import check
from tests.support.server_process import Server
from tests.support.tiny_chat_model import BOS, EOS, make_tokenizer
from tokenplane_engine import SamplingParams

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL, CHAT, TEXT = "org/tiny", "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {str(id): 30 for id in make_tokenizer().encode("abcdefgh ", add_special_tokens=False).ids}
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}


class Weather(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima"]
    days: int = pydantic.Field(ge=1, le=9)


WEATHER = openai.pydantic_function_tool(Weather, name="weather")
CLOCK = {"type": "function", "function": {"name": "clock"}}


def streamed(server, route, **body):
    status, events = server.ask(route, {"model": MODEL, "stream": True, **body})
    assert (status, events.pop()) == (200, "[DONE]")
    assert len({check(event)["id"] for event in events}) == 1
    return events


def whole(server, route, **body):
    status, response = server.ask(route, {"model": MODEL, **body})
    assert status == 200, response
    return check(response)


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({"temperature": 0}, {}),
        ({"temperature": 0.9, "top_p": 0.8, "seed": 7, "n": 3}, {}),
        ({"seed": -1, "presence_penalty": 1.5, "frequency_penalty": -0.5}, {"top_k": 5, "min_p": 0.1}),
        ({"temperature": 0}, {"repetition_penalty": 1.7, "min_tokens": 4, "stop_token_ids": list(range(200))}),
    ],
)
def test_both_routes_answer_as_the_engine_does(client, offline, settings, extra):
    params = SamplingParams(max_tokens=20, **settings, **extra)
    request = {"model": MODEL, "max_tokens": 20, "extra_body": extra, **settings}
    text, chat = (
        client.completions.create(prompt="Hi", **request),
        client.chat.completions.create(messages=HELLO, **request),
    )
    for response, texts, (expected,) in [
        (text, [choice.text for choice in text.choices], offline.generate("Hi", params)),
        (chat, [choice.message.content for choice in chat.choices], offline.chat(HELLO, params)),
    ]:
        check(response.to_dict())
        assert texts == [output.text for output in expected.outputs]
        assert [(c.index, c.finish_reason) for c in response.choices] == [
            (output.index, output.finish_reason) for output in expected.outputs
        ]
        read, written = len(expected.prompt_token_ids), sum(len(output.token_ids) for output in expected.outputs)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        assert (response.usage.to_dict(), response.model) == (usage, MODEL)


def test_a_chat_stream_joins_to_the_whole_answer(client, server):
    request = {"messages": HELLO, "n": 3, "seed": 1, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    expected = whole(server, CHAT, **request)
    *chunks, last = streamed(server, CHAT, stream_options={"include_usage": True}, **request)
    assert (last["choices"], last["usage"]) == ([], expected["usage"])
    assert all(chunk["usage"] is None for chunk in chunks)
    for index, choice in enumerate(expected["choices"]):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert own[0]["delta"]["role"] == "assistant"
        assert [one["finish_reason"] for one in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        scores = [entry for one in own if one["logprobs"] for entry in one["logprobs"]["content"]]
        assert scores == choice["logprobs"]["content"]
    texts = [""] * 3
    for chunk in client.chat.completions.create(model=MODEL, stream=True, **request):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [choice["message"]["content"] for choice in expected["choices"]]


def test_a_completion_stream_joins_to_the_whole_answer(client, server):
    request = {"prompt": ["né", "two"], "n": 2, "seed": 2, "echo": True, "logprobs": 1}
    expected, chunks = whole(server, TEXT, **request), streamed(server, TEXT, **request)
    assert [choice["text"][:2] for choice in expected["choices"]] == ["né", "né", "tw", "tw"]
    for index, choice in enumerate(expected["choices"]):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(one["text"] for one in own) == choice["text"]
        assert {key: [x for one in own for x in one["logprobs"][key]] for key in choice["logprobs"]} == choice[
            "logprobs"
        ]
    pieces = client.completions.create(model=MODEL, stream=True, **request)
    assert "".join(p.choices[0].text for p in pieces if p.choices[0].index == 3) == expected["choices"][3]["text"]


def test_a_prompt_may_be_token_ids_and_the_default_is_16_tokens(server):
    ids, request = make_tokenizer().encode("abc").ids, {"temperature": 0, "ignore_eos": True}
    expected = whole(server, TEXT, prompt="abc", **request)
    assert expected["usage"]["completion_tokens"] == 16
    for prompt in (ids, [ids], ["abc"]):
        assert whole(server, TEXT, prompt=prompt, **request)["choices"] == expected["choices"]
    assert whole(server, TEXT, prompt=ids, echo=True, max_tokens=0)["choices"][0]["text"] == "<s>abc"


def test_echo_scores_the_prompt(client, offline):
    response = client.completions.create(model=MODEL, prompt="aé</s>b", echo=True, logprobs=2, max_tokens=0)
    (choice,), (expected,) = (
        response.choices,
        offline.generate("aé</s>b", SamplingParams(max_tokens=1, prompt_logprobs=2)),
    )
    assert (choice.text, choice.finish_reason, response.usage.completion_tokens) == ("aé</s>b", "length", 0)
    assert choice.logprobs.tokens == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "</s>", "b"]
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 2, 6]
    entries = list(zip(expected.prompt_token_ids, expected.prompt_logprobs, strict=True))[1:]
    assert choice.logprobs.token_logprobs == [None, *(entry[token] for token, entry in entries)]
    tops = [sorted(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert tops == [sorted(entry.values()) for _, entry in entries]


def test_offsets_point_at_their_tokens(client):
    response = client.completions.create(model=MODEL, prompt="né", echo=True, logprobs=0, logit_bias=LETTERS, seed=1)
    (choice,) = response.choices
    assert (
        [choice.text[at] for at in choice.logprobs.text_offset[4:]] == choice.logprobs.tokens[4:] == [*choice.text[2:]]
    )


def test_chat_logprobs_have_bytes_and_the_likeliest_in_order(client, strings, offline):
    strings.say("é")
    response = client.chat.completions.create(model=MODEL, messages=HELLO, temperature=0, logprobs=True, top_logprobs=3)
    first, second = check(response.to_dict())["choices"][0]["logprobs"]["content"]
    assert bytes(first["bytes"] + second["bytes"]).decode() == response.choices[0].message.content == "é"
    expected = offline.chat(HELLO, SamplingParams(max_tokens=1, logprobs=3))[0].outputs[0].logprobs[0]
    assert [top["logprob"] for top in first["top_logprobs"]] == sorted(expected.values(), reverse=True)
    assert -math.inf < first["logprob"] < first["top_logprobs"][-1]["logprob"]


@pytest.mark.parametrize("stop", ["END", ["", "zz", "END"]])
def test_no_part_of_a_stop_string_is_sent(server, strings, stop):
    strings.say("EN 🙂\u2028\n\ndata: xEND")
    chunks = streamed(server, TEXT, prompt="a", temperature=0, stop=stop, max_tokens=50)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "EN 🙂\u2028\n\ndata: x"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    whole(server, TEXT, prompt="a", temperature=0, max_tokens=1)  # Takes the script's last token.


def test_model_chooses_an_adapter(client, server, offline, adapter):
    assert [(model.id, model.parent) for model in client.models.list()] == [(MODEL, None), ("tuned", MODEL)]
    assert client.models.retrieve(MODEL).id == MODEL
    check(server.ask("/v1/models")[1])
    texts = [
        client.completions.create(model=name, prompt="Hi", temperature=0).choices[0].text for name in (MODEL, "tuned")
    ]
    params = SamplingParams(temperature=0, max_tokens=16)
    assert texts == [offline.generate("Hi", params, lora=lora)[0].outputs[0].text for lora in (None, adapter)]
    assert texts[0] != texts[1]
    with pytest.raises(openai.NotFoundError, match="use one of org/tiny, tuned"):
        client.completions.create(model=str(adapter), prompt="Hi")


def test_the_template_sees_what_was_sent(client):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "{{ 2 }}"}]},
        {"role": "assistant", "content": None, "refusal": None, "annotations": []},
    ]
    request = {"model": MODEL, "max_tokens": 8, "temperature": 0, "user": "ann"}
    chat = client.chat.completions.create(
        messages=messages, extra_body={"chat_template_kwargs": {"name": "Bo"}}, **request
    )
    text = client.completions.create(prompt="system: One\n{{ 2 }}\nassistant: \nBo:", **request)
    assert (chat.choices[0].message.content, chat.usage) == (text.choices[0].text, text.usage)


def test_the_client_parses_structured_output(client):
    request = {"model": MODEL, "messages": HELLO, "seed": 1, "n": 6}
    response = client.chat.completions.parse(response_format=Weather, extra_body=NO_THOUGHT, **request)
    assert len({choice.message.parsed.days for choice in response.choices}) > 1
    bias = {str(id): 9 for id in make_tokenizer().encode('"}', add_special_tokens=False).ids}
    response = client.chat.completions.create(response_format={"type": "json_object"}, logit_bias=bias, **request)
    assert {type(json.loads(choice.message.content)) for choice in response.choices} == {dict}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1, "é"]}}}
    response = client.completions.create(model=MODEL, prompt=[BOS], extra_body={"response_format": form})
    assert response.choices[0].text == '[1, "é"]'


@pytest.mark.parametrize(
    ("settings", "said"), [({}, "<think>\nHm.\n</think>\n\nYes."), ({"reasoning_effort": "low"}, "Hm.</think>Yes.")]
)
def test_reasoning_comes_apart_from_content(client, server, strings, settings, said):
    request = {"messages": HELLO, "temperature": 0, **settings}
    strings.say(said)
    message = client.chat.completions.create(model=MODEL, **request).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
    strings.say(said)
    deltas = [chunk["choices"][0]["delta"] for chunk in streamed(server, CHAT, **request)]
    assert ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")] == [
        "Hm.",
        "Yes.",
    ]


def test_a_schema_binds_the_content_and_leaves_the_reasoning_free(client):
    bias = LETTERS | {str(make_tokenizer().token_to_id("</think>")): 30, str(EOS): 100}
    request = {"model": MODEL, "messages": HELLO, "reasoning_effort": "high", "logit_bias": bias, "seed": 1, "n": 4}
    messages = [choice.message for choice in client.chat.completions.parse(response_format=Weather, **request).choices]
    assert all(isinstance(message.parsed, Weather) for message in messages)
    assert set("".join(getattr(message, "reasoning_content", "") for message in messages)) > {"a"}


def test_a_conversation_with_tools(client, server, strings):
    said = (
        '<think>Two.</think>Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n'
        '</tool_call>\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    )
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}, CLOCK]
    request = {"messages": HELLO, "tools": tools, "temperature": 0}
    strings.say(said)
    response = client.chat.completions.create(model=MODEL, **request)
    check(response.to_dict())
    strings.say(said)
    with client.chat.completions.stream(model=MODEL, **request) as stream:
        joined = stream.get_final_completion()
    for (choice,) in (response.choices, joined.choices):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert calls == [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
        assert len({call.id for call in choice.message.tool_calls}) == 2
    strings.say(said)
    chunks = streamed(server, CHAT, parallel_tool_calls=False, **request)
    assert {call["index"] for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())} == {0}

    message = response.choices[0].message
    history = [*HELLO, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}]
    settings = {"model": MODEL, "temperature": 0, "max_tokens": 8}
    chat = client.chat.completions.create(messages=history, tools=tools, tool_choice="none", **settings)
    past = said.removeprefix("<think>Two.</think>").replace("\n<tool_call>", "<tool_call>")
    text = client.completions.create(prompt=f"user: Hello\nassistant: {past}\ntool: Rain\nassistant:", **settings)
    assert (chat.choices[0].message.content, chat.usage) == (text.choices[0].text, text.usage)


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"weather", "clock"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}, {"clock"}),
    ],
)
def test_tool_choice_makes_a_random_model_call(client, tool_choice, names):
    request = {"model": MODEL, "messages": HELLO, "tools": [WEATHER, CLOCK], "seed": 1, "n": 8, "temperature": 2}
    response = client.chat.completions.create(
        tool_choice=tool_choice, parallel_tool_calls=False, extra_body=NO_THOUGHT, **request
    )
    assert {(choice.finish_reason, choice.message.content) for choice in response.choices} == {("tool_calls", None)}
    calls = list(itertools.chain.from_iterable(choice.message.tool_calls for choice in response.choices))
    assert ({call.function.name for call in calls}, len(calls)) == (names, 8)
    for function in (call.function for call in calls):
        assert (
            function.arguments == "{}" if function.name == "clock" else Weather.model_validate_json(function.arguments)
        )


@pytest.mark.slow
def test_a_real_model_answers_and_keeps_to_a_schema(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with Server(tmp_path, name, "--speculative", "ngram") as server, server.client() as client:
        request = {"model": name, "temperature": 0, "max_tokens": 30}
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = client.chat.completions.create(messages=question, logprobs=True, **request).choices
        assert "Paris" in choice.message.content == "".join(entry.token for entry in choice.logprobs.content)
        question = [{"role": "user", "content": "In JSON: the city is Lima, and the days are 3."}]
        (choice,) = client.chat.completions.parse(messages=question, response_format=Weather, **request).choices
        assert choice.message.parsed == Weather(city="Lima", days=3)
        client.completions.create(prompt="one two three, one two three, one two", **request)
        counts = server.metrics()
        assert 0 < counts["accepted_tokens_total"] <= counts["drafted_tokens_total"]
