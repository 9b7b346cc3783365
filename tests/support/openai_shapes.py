"""Holds a response to OpenAI's specification.

The `openai` package's types are generated from it, and are always checked, strictly. If OPENAI_SPEC names a copy of
the specification's openapi.json, its schemas are checked too.
"""

import functools
import json
import os
from pathlib import Path

import pydantic
from openai import types
from openai.types import chat

_KINDS = {
    "chat.completion": (chat.ChatCompletion, "CreateChatCompletionResponse"),
    "chat.completion.chunk": (chat.ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    "text_completion": (types.Completion, "CreateCompletionResponse"),
    "model": (types.Model, "Model"),
}


def check(body):
    """Returns `body`."""
    if "error" in body:
        assert body["error"].keys() == {"message", "type", "param", "code"}
        _check(types.ErrorObject, "Error", body["error"])
    elif body["object"] == "list":
        assert [check(model)["object"] for model in body["data"]] == ["model"] * len(body["data"])
    elif body["object"] == "text_completion":
        _check(*_KINDS["text_completion"], body | {"choices": [_as_specified(choice) for choice in body["choices"]]})
    else:
        _check(*_KINDS[body["object"]], body)
    return body


def _as_specified(choice):
    """The specification forgets nulls that OpenAI sends: in a stream until its end, and for an echo's first token."""
    choice = choice | {"finish_reason": choice["finish_reason"] or "stop"}
    if (scores := choice["logprobs"]) and scores["token_logprobs"][:1] == [None]:
        choice["logprobs"] = {name: values[1:] for name, values in scores.items()}
    return choice


def _check(kind, name, body):
    if body.get("usage", 0) is None:
        body = {key: value for key, value in body.items() if key != "usage"}
    _adapter(kind).validate_json(json.dumps(body, allow_nan=False), strict=True)
    if path := os.environ.get("OPENAI_SPEC"):
        _validator(path, name).validate(body)


@functools.cache
def _adapter(kind):
    return pydantic.TypeAdapter(kind)


@functools.cache
def _validator(path, name):
    import jsonschema

    def nullable(schema):  # OpenAPI 3.0's spelling, which the specification still has in places.
        return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema

    components = json.loads(Path(path).read_bytes(), object_hook=nullable)["components"]
    return jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})
