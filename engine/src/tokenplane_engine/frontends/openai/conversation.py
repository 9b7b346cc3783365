"""Turns a request's messages, in any of OpenAI's shapes, into those that chat templates expect."""

from collections.abc import Sequence
from typing import Any

from tokenplane_engine.frontends.openai.bounds import check_containers
from tokenplane_engine.frontends.openai.call import Json
from tokenplane_engine.frontends.openai.errors import ApiError, missing_error
from tokenplane_engine.frontends.openai.schema import CalledFunction, ImagePart, Message, PastCall, TextPart, parse_json
from tokenplane_engine.frontends.openai.tools import CUSTOM_INPUT
from tokenplane_engine.text.history import short_call_id


def read_messages(messages: Sequence[Message], *, knows_developer: bool, short_ids: bool) -> list[Json]:
    """Return the messages as a chat template takes them.

    `knows_developer` says that the template has that role, and `short_ids` that it takes only call ids of nine letters
    and digits.
    """
    conversation = []
    legacy_call_id = "call_0"  # `function_call` has no id, so a function's result belongs to the last call.
    for index, message in enumerate(messages):
        place = f"messages[{index}]"
        role = message.role
        answered_id = message.tool_call_id
        calls = list(message.tool_calls or ())
        if message.function_call and not calls:
            legacy_call_id = f"call_{index}"
            calls = [PastCall(id=legacy_call_id, function=message.function_call)]
        if role == "function":
            role = "tool"
            answered_id = legacy_call_id
        elif role == "developer" and not knows_developer:
            role = "system"
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning_content or message.reasoning,
            "tool_calls": [_call(call, place, short_ids=short_ids) for call in calls],
            "tool_call_id": answered_id and _call_id(answered_id, short_ids=short_ids),
        }
        given = {name: value for name, value in optional.items() if value}
        conversation.append({"role": role, "content": _content(message, place)} | given)
    return conversation


def _content(message: Message, place: str) -> str | list[Json]:
    content = message.content
    if content is None and message.role not in ("assistant", "function"):
        raise missing_error(f"{place}.content")
    if not content:
        return message.refusal or ""
    if isinstance(content, str):
        return content
    return [_part(part, f"{place}.content[{index}]") for index, part in enumerate(content)]


def _part(part: TextPart | ImagePart, place: str) -> Json:
    if isinstance(part, ImagePart):
        return part.model_dump()
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise missing_error(f"{place}.{part.type}")
    return {"type": "text", "text": text}


def _call(call: PastCall, place: str, *, short_ids: bool) -> Json:
    if call.function:
        function = {"name": call.function.name, "arguments": _arguments(call.function)}
    elif call.custom:
        function = {"name": call.custom.name, "arguments": {CUSTOM_INPUT: call.custom.input}}
    else:
        raise missing_error(f"{place}.tool_calls.function")
    return {"id": _call_id(call.id or "", short_ids=short_ids), "type": "function", "function": function}


def _arguments(function: CalledFunction) -> Any:
    """Return an object if the model wrote one, and else the text that it wrote."""
    written = function.arguments
    if not isinstance(written, str):
        return written or {}
    check_containers(written)
    try:
        arguments = parse_json(written.strip() or "{}")
    except ApiError:
        return written
    return arguments if isinstance(arguments, dict) else written


def _call_id(id: str, *, short_ids: bool) -> str:
    return short_call_id(id) if short_ids else id
