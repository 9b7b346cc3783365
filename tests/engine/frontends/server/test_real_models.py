"""Trained models reason and call tools, through the server and OpenAI's client."""

import json

import pytest

from tests.support.server_process import Server
from tests.support.tiny_models import SMOLLM

pytestmark = pytest.mark.slow

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city's name"}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_temperature", "description": "Get the current temperature in a city", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}


def ask(server, model, messages, **more):
    """Return the reply, after checking that the streamed one is the same."""
    completions = server.client().chat.completions
    request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 500, **more}
    (whole,) = completions.create(**request).choices
    deltas = [chunk.choices[0] for chunk in completions.create(**request, stream=True)]

    def joined(field):
        return "".join(getattr(choice.delta, field, None) or "" for choice in deltas)

    streamed_calls = [call.function for choice in deltas for call in choice.delta.tool_calls or ()]
    calls = [call.function for call in whole.message.tool_calls or ()]
    assert joined("content") == (whole.message.content or "")
    assert joined("reasoning_content") == getattr(whole.message, "reasoning_content", "")
    assert [call.name for call in streamed_calls if call.name] == [call.name for call in calls]
    assert "".join(call.arguments or "" for call in streamed_calls) == "".join(call.arguments for call in calls)
    assert deltas[-1].finish_reason == whole.finish_reason
    return whole


def call_and_answer(server, model, **more):
    """Have the model call the tool and answer from its result. Return both of its messages."""
    asking = ask(server, model, [QUESTION], tools=TOOLS, **more)
    assert asking.finish_reason == "tool_calls", asking.message
    (call,) = asking.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Oslo"})

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"city": "Oslo", "celsius": 17}'}
    more["tool_choice"] = "none" if "tool_choice" in more else "auto"
    answering = ask(server, model, [QUESTION, asking.message, result], tools=TOOLS, **more)
    assert (answering.finish_reason, answering.message.tool_calls) == ("stop", None), answering.message
    assert "17" in answering.message.content
    assert "<" not in answering.message.content
    return asking.message, answering.message


def open_server(folder, model):
    return Server(folder, model, "--quantization", "int8", "--max-model-len", 2048, patience=1200)


def test_the_real_model_smollm3_thinks_calls_a_tool_and_uses_its_result(tmp_path):
    with open_server(tmp_path, SMOLLM3) as server:
        asking, answering = call_and_answer(server, SMOLLM3)
        assert "Oslo" in asking.reasoning_content
        assert asking.content is None
        assert "17" in answering.reasoning_content
        forced = ask(server, SMOLLM3, [QUESTION], tools=TOOLS, tool_choice="required").message
        assert [json.loads(call.function.arguments) for call in forced.tool_calls] == [{"city": "Oslo"}]
        for message in call_and_answer(server, SMOLLM3, reasoning_effort="none"):
            assert not hasattr(message, "reasoning_content")


def test_the_real_model_granite_calls_a_tool_and_uses_its_result(tmp_path):
    with open_server(tmp_path, GRANITE) as server:
        call_and_answer(server, GRANITE)
        call_and_answer(server, GRANITE, tool_choice="required", parallel_tool_calls=False)


def test_smollm2_is_made_to_call_a_tool_though_its_template_has_none(tmp_path):
    with open_server(tmp_path, SMOLLM) as server:
        call_and_answer(server, SMOLLM, tool_choice={"type": "function", "function": {"name": "get_temperature"}})


def test_the_real_model_gpt2_is_served_with_a_given_template_and_made_to_call_a_tool(tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    cities = {"city": {"enum": ["Oslo", "Rome"]}}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS | {"properties": cities}}}]
    with Server(tmp_path, "openai-community/gpt2", "--chat-template", template) as server:
        (call,) = ask(
            server, "openai-community/gpt2", [QUESTION], tools=tools, tool_choice="required"
        ).message.tool_calls
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Rome"})
