"""What the tests of the translated APIs share. The oracle of a translation is the chat request written by hand."""

import json

import pytest

from tokenplane_engine.frontends.openai.errors import ApiError

MODEL = "org/tiny"
SHOWS_ALL = """{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}
{% for m in messages %}[{{ m.role }}|{{ m.reasoning_content }}|{{ m.tool_call_id }}|{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.id }}{{ c.function | tojson }}{% endfor %}]{% endfor %}
{{ reasoning_effort }}{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"""
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "description": "Rain?", "parameters": CITY}}


def said_call(name, **arguments):
    """A call, as the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompt_of(speaker, route, body):
    speaker.say("")
    return speaker.service.submit(route, {"model": "m", "temperature": 0} | body).results()[0].prompt


def chat_prompt(speaker, messages, **body):
    return prompt_of(speaker, "/v1/chat/completions", {"messages": messages, "max_tokens": 1} | body)


def refusal(speaker, route, body):
    with pytest.raises(ApiError) as caught:
        speaker.service.submit(route, {"model": "m"} | body)
    assert caught.value.status == 400
    return caught.value


def named_events(server, route, body):
    """A stream's events, each of which must be named after its type."""
    connection = server.send(route, {"model": MODEL, "temperature": 0, "stream": True} | body)
    try:
        *texts, rest = connection.getresponse().read().decode().split("\n\n")
    finally:
        connection.close()
    assert not rest
    events = []
    for text in texts:
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
