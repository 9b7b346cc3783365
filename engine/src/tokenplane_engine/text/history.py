"""Checks a conversation, and reshapes it for templates that refuse what clients send."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tokenplane import UnsupportedError, checks
from tokenplane_engine.text.template_text import TemplateText, concatenate

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
PICTURE = "image"
"""The type of the part that a template sees in the place of a picture."""
_INSTRUCTING_ROLES = ("system", "developer")


def as_data(value: Any) -> Any:
    """Return a copy made of JSON's types, so that a template can call no method of a caller's object."""
    if value is None or type(value) in (str, int, float, bool, TemplateText):
        return value
    if isinstance(value, Mapping):
        return {as_data(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_data(item) for item in value]
    if isinstance(value, tuple):
        return tuple(as_data(item) for item in value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, np.generic):
        return as_data(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return as_data(dataclasses.asdict(value))
    if hasattr(value, "model_dump"):  # A reply from OpenAI's client, sent back as it came.
        return as_data(value.model_dump())
    return f"<{type(value).__name__}>"


def read_message(given: Any) -> Message:
    """Check a message, and return it as transformers passes it on: with no None, and reasoning under both names."""
    checks.require(
        isinstance(given, dict) and isinstance(given.get("role"), str),
        f'a message is a dict with a "role" and a "content", not {given!r:.60}',
    )
    message = {key: value for key, value in given.items() if value is not None}
    _check_content(message)
    calls = message.get("tool_calls", [])
    checks.require(
        isinstance(calls, list | tuple) and all(isinstance(call, dict) for call in calls),
        f"a message's tool_calls must be a list of dicts, not {calls!r:.60}",
    )
    reasoning = [message[field] for field in REASONING_FIELDS if field in message]
    if reasoning:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _check_content(message: Message) -> None:
    role = message["role"]
    content = message.get("content")
    if isinstance(content, str) or has_parts(message):
        return
    if isinstance(content, list | tuple) and (role != "tool" or any(map(is_media_part, content))):
        if all(_is_text_part(part) or is_picture_part(part) for part in content):
            return
        raise UnsupportedError("only text and pictures are supported in a message's content")
    may_be_empty = role == "assistant" or bool(message.get("tool_calls"))
    may_be_json = role == "tool"  # A tool's result may be any JSON value.
    is_allowed = may_be_empty if content is None else may_be_json
    checks.require(is_allowed, f"a message's content must be text, not {content!r:.60}")


def has_parts(message: Message) -> bool:
    """Return whether a message's content is a list of text parts."""
    content = message.get("content")
    return isinstance(content, list | tuple) and all(map(_is_text_part, content))


def has_pictures(message: Message) -> bool:
    """Return whether a message's content is a list of parts, of which some are pictures."""
    content = message.get("content")
    return isinstance(content, list | tuple) and any(map(is_picture_part, content))


def parts_of(message: Message) -> list[dict[str, Any]]:
    """Return a message's content as a list of parts."""
    return list(message["content"]) if has_pictures(message) else [{"type": "text", "text": text_of(message)}]


def with_parts(message: Message) -> Message:
    """Return a message whose content is a list of parts."""
    return message if has_parts(message) else {**message, "content": parts_of(message)}


def text_of(message: Message) -> str:
    """Return a message's content as one string."""
    if has_pictures(message):
        raise UnsupportedError(f"a picture is not supported here under the role {message['role']!r:.40}")
    content = message.get("content", "")
    if has_parts(message):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def join_paragraphs(*texts: str) -> str:
    """Join texts with an empty line between them. A marker that is a control token in one of them stays one."""
    return concatenate(texts, "\n\n")


def variants(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the conversation as it is, and then with each combination of repairs, the smallest first.

    Giving up the system role is the last resort.
    """
    yield from _repaired(messages)
    if any(message["role"] in _INSTRUCTING_ROLES for message in messages):
        yield from _repaired(system_into_user(messages))


def _repaired(messages: list[Message]) -> Iterator[list[Message]]:
    yield messages
    useful = [repair for repair in _REPAIRS if repair(messages) != messages]
    for count in range(1, len(useful) + 1):
        for repairs in itertools.combinations(useful, count):
            repaired = messages
            for repair in repairs:
                repaired = repair(repaired)
            yield repaired


def short_call_id(id: str) -> str:
    """Return an id of nine letters and digits, which is all that Mistral's templates take."""
    if re.fullmatch("[a-zA-Z0-9]{9}", id):
        return id
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def is_picture_part(part: Any) -> bool:
    """Return whether a part is a picture, as the server passes it on or as a template sees it."""
    return isinstance(part, dict) and part.get("type") in ("image_url", PICTURE)


def is_media_part(part: Any) -> bool:
    return isinstance(part, Mapping) and bool(re.search("image|audio|video", str(part.get("type"))))


def _content_as_text(messages: list[Message]) -> list[Message]:
    """Give every message without pictures a string as its content, and no empty list of calls."""
    repaired = [dict(message) for message in messages]
    for message in repaired:
        if not has_pictures(message):
            message["content"] = text_of(message)
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
    return repaired


def _developer_as_system(messages: list[Message]) -> list[Message]:
    return [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]


def one_system_message(messages: list[Message]) -> list[Message]:
    """Merge all system and developer messages into one, at the start."""
    if not any(message["role"] in _INSTRUCTING_ROLES for message in messages[1:]):
        return messages
    instructions = [text_of(message) for message in messages if message["role"] in _INSTRUCTING_ROLES]
    others = [message for message in messages if message["role"] not in _INSTRUCTING_ROLES]
    return [{"role": "system", "content": join_paragraphs(*instructions)}, *others]


def system_into_user(messages: list[Message]) -> list[Message]:
    """Move the system and developer messages, of which there is at least one, into the first user message."""
    first, *others = one_system_message(messages)
    if not others or others[0]["role"] != "user":
        return [{"role": "user", "content": text_of(first)}, *others]
    if has_pictures(others[0]):
        instructions = {"type": "text", "text": join_paragraphs(text_of(first), "")}
        return [{**others[0], "content": [instructions, *others[0]["content"]]}, *others[1:]]
    return [{**others[0], "content": join_paragraphs(text_of(first), text_of(others[0]))}, *others[1:]]


def _arguments_as_objects(messages: list[Message]) -> list[Message]:
    def convert(arguments: Any) -> Any:
        if isinstance(arguments, dict):
            return arguments
        try:
            parsed = json.loads(arguments or "{}")
        except (TypeError, ValueError, RecursionError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"arguments": arguments}

    return _convert_arguments(messages, convert)


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def convert(arguments: Any) -> str:
        return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)

    return _convert_arguments(messages, convert)


def _convert_arguments(messages: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    def convert_call(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return {**call, "function": {**call["function"], "arguments": convert(call["function"].get("arguments"))}}
        return {**call, "arguments": convert(call.get("arguments"))}

    return _convert_calls(messages, convert_call)


def _convert_calls(messages: list[Message], convert: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Message]:
    return [
        {**message, "tool_calls": list(map(convert, message["tool_calls"]))} if message.get("tool_calls") else message
        for message in messages
    ]


def _short_call_ids(messages: list[Message]) -> list[Message]:
    def shorten(holder: dict[str, Any], key: str) -> dict[str, Any]:
        id = holder.get(key)
        return {**holder, key: short_call_id(id)} if isinstance(id, str) else holder

    results_done = [shorten(message, "tool_call_id") for message in messages]
    return _convert_calls(results_done, lambda call: shorten(call, "id"))


def one_call_a_message(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result."""
    repaired = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            repaired.append(message)
            continue
        results = []
        while index < len(messages) and messages[index]["role"] in ("tool", "ipython"):
            results.append(messages[index])
            index += 1
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        results_of_call: list[list[Message]] = [[] for _ in calls]
        for position, result in enumerate(results):
            place = places.get(result.get("tool_call_id") or "", min(position, len(calls) - 1))
            results_of_call[place].append(result)
        for place, call in enumerate(calls):
            start = message if place == 0 else {"role": message["role"], "content": ""}
            repaired += [{**start, "tool_calls": [call]}, *results_of_call[place]]
    return repaired


_REPAIRS = (
    _content_as_text,
    _developer_as_system,
    one_system_message,
    _arguments_as_objects,
    _arguments_as_text,
    _short_call_ids,
    one_call_a_message,
)
