"""A valid request with any one value replaced is answered or refused, and never makes the server fail."""

import copy
import json

import pytest

from tests.engine.frontends.translated.prompts import CITY
from tokenplane_engine.frontends.openai.errors import ApiError

pytestmark = pytest.mark.slow

TEXT = [{"type": "text", "text": "a"}]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "a"}, "citations": {}}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": TEXT, "content": TEXT, "encrypted_content": "a"},
        {"role": "assistant", "content": TEXT},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": TEXT},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": CITY}]},
        {"type": "custom", "name": "c", "format": GRAMMAR},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
    "text": {"format": {"type": "json_schema", "schema": CITY}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "max_output_tokens": 2,
}
MESSAGE = {
    "system": TEXT,
    "messages": [
        {"role": "user", "content": [DOCUMENT]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "a"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
        {"role": "system", "content": "a"},
    ],
    "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{"a": 1}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"format": {"type": "json_schema", "schema": CITY}},
    "stop_sequences": ["a"],
    "max_tokens": 2,
}
ODD_VALUES = [None, "", "é\0", "assistant", "image", [], {}, [{}], True, 1e999]


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def replaced(body, path, value):
    inner = body = copy.deepcopy(body)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return body


@pytest.mark.parametrize(("route", "body"), [("/v1/responses", RESPONSE), ("/v1/messages", MESSAGE)])
def test_no_odd_value_is_a_fault_of_the_server(speaker, route, body):
    statuses = set()
    for path in paths(body):
        for value in ODD_VALUES:
            speaker.say("")
            request = {"model": "m", "temperature": 0} | replaced(body, path, value)
            try:
                json.dumps(speaker.service.submit(route, request).result(), allow_nan=False)
                statuses.add(200)
            except ApiError as error:
                statuses.add(error.status)
    assert statuses == {200, 400}
