"""Applies `reasoning_effort`, and finds whether a prompt ends inside the reasoning.

Both work from what the chat template renders, so they need to know nothing about the model.
"""

from collections.abc import Callable
from typing import Literal

from tokenplane_engine.frontends.openai.call import Json
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.text.prompts import Prompt

Render = Callable[[list[Json], Json], Prompt]
"""Makes a prompt from messages and the template's variables."""
Markers = tuple[str, str] | None
"""The markers that open and close reasoning, if the model has any."""

_SWITCHES = ("enable_thinking", "thinking")
_OFF_COMMAND = "/no_think"
"""Nemotron Nano 2's template has no variable. It looks for this in the messages, and takes it out."""


def reasoning_state(prompt: Prompt, markers: Markers, last: Json) -> Literal["open", "closed", "undecided"]:
    """Say whether the prompt ends inside the reasoning, or after it. `last` is the conversation's last message."""
    text = (prompt.text or "").rstrip()
    if not markers:
        return "undecided"
    opener, closer = markers
    if text.endswith(closer):
        return "closed"
    _, found, after = text.rpartition(opener)
    if not found or closer in after:
        return "undecided"
    # The opener may be part of a message. It counts only if nothing follows it but the start of the reply.
    reply_starts = [_text(last), last.get("reasoning_content", "")] if last["role"] == "assistant" else [""]
    return "open" if any(start.strip().endswith(after.strip()) for start in reply_starts) else "undecided"


def prompt_for_effort(
    render: Render, messages: list[Json], variables: Json, *, effort: str, markers: Markers, source: str
) -> Prompt:
    """Return a prompt that meets `effort`, or refuse it. The request's own `variables` take precedence."""
    wants_reasoning = effort != "none"
    switched = _switches(effort)
    prompt = render(messages, switched | variables)
    if any(variables.get(name, value) != value for name, value in switched.items()):
        return prompt
    state = reasoning_state(prompt, markers, messages[-1])
    if state == "undecided":
        # The model decides. A prompt that differs from that for the opposite effort tells it what to do.
        is_usual = wants_reasoning == bool(markers)
        is_met = is_usual or prompt.text != render(messages, variables | _switches(_opposite(effort))).text
    else:
        is_met = wants_reasoning == (state == "open")
    if is_met:
        return prompt
    if not wants_reasoning and _OFF_COMMAND in source:
        prompt = render(_with_off_command(messages), switched | variables)
        if reasoning_state(prompt, markers, messages[-1]) == "closed":
            return prompt
    message = f"this model's chat template has no switch for reasoning_effort {effort} in this conversation"
    raise ApiError(400, f"{message}: leave it out", "reasoning_effort", "unsupported_value")


def _switches(effort: str) -> Json:
    return {"reasoning_effort": effort} | dict.fromkeys(_SWITCHES, effort != "none")


def _opposite(effort: str) -> str:
    return "high" if effort == "none" else "none"


def _with_off_command(messages: list[Json]) -> list[Json]:
    """Add the command to the last message that the template searches for it."""
    changed = list(messages)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] in ("user", "system"):
            content = message["content"]
            if isinstance(content, list) and any(part["type"] != "text" for part in content):
                changed[index] = message | {"content": [*content, {"type": "text", "text": _OFF_COMMAND}]}
            else:
                changed[index] = message | {"content": f"{_text(message)} {_OFF_COMMAND}"}
            break
    return changed


def _text(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
