"""Writes into a conversation what its chat template would leave out: tools, past calls, results and reasoning.

What a template leaves out is found by rendering small sample conversations, once for each template.
"""

import itertools

from tokenplane_engine.frontends.openai.call import Json
from tokenplane_engine.frontends.openai.reply_format import ReplyFormat
from tokenplane_engine.frontends.openai.tool_formats import PLAIN_CALLS, FunctionCall, ToolFormat, json_text
from tokenplane_engine.text import history
from tokenplane_engine.text.chat import ChatTemplate
from tokenplane_engine.text.template_text import concatenate, from_template

_SAMPLE = "sample_text"
"""Stands in a sample conversation at each place that is being tested."""
_QUESTION: Json = {"role": "user", "content": "?"}
_ANSWER: Json = {"role": "assistant", "content": "!"}
_DEFAULT_SYSTEM_MESSAGE: Json = {"role": "system", "content": "You are a helpful assistant that can call tools."}


def fill_gaps(
    messages: list[Json], tools: list[Json] | None, template: ChatTemplate, reply_format: ReplyFormat
) -> tuple[list[Json], list[Json] | None]:
    """Return the messages and the tools to render. The tools are None if they have moved into the messages."""
    tool_format = reply_format.calls or PLAIN_CALLS
    samples = _Samples(template, with_tools=tools is not None)
    if any(message["role"] == "system" for message in messages[1:]) and samples.drops_later_system_message():
        messages = history.one_system_message(messages)

    roles = [message["role"] for message in messages]
    if ("user", "user") in itertools.pairwise(roles) and samples.needs_alternating_turns():
        messages = _with_user_turns_joined(messages)

    has_calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
    if has_calls and samples.drops_calls():
        messages = _with_calls_as_text(messages, reply_format)
        role = tool_format.result_role
        messages = _with_results_as(role if samples.shows_role(role) else "user", messages)
    elif has_calls:
        if not tool_format.has_text_beside_calls:
            messages = list(map(_with_text_as_reasoning, messages))
        if samples.drops_second_call():
            messages = history.one_call_a_message(messages)

    # Mistral's templates take reasoning only as a part of the content, and its models expect it in every turn.
    thinking = reply_format.thinking
    if thinking and thinking[0] == "[THINK]" and not samples.shows_reasoning():
        messages = [_with_reasoning_as_text(message, thinking) for message in messages]

    if tools is None:
        return messages, None
    if not samples.reads_tools:
        return _with_tools_inside(messages, tools, samples, tool_format), None
    if samples.needs_descriptions():
        tools = [tool | {"function": _described(tool["function"])} for tool in tools]
    return messages, tools


def keeps_later_system_message(template: ChatTemplate) -> bool:
    """Return whether the template shows a system message in the middle of a conversation, and leaves it there."""
    system = {"role": "system", "content": "!"}
    earlier = {"role": "user", "content": "earlier_text"}
    text = template.trial([system, earlier, _ANSWER, _QUESTION, system | {"content": _SAMPLE}], None) or ""
    return _SAMPLE in text.partition(earlier["content"])[2]


class _Samples:
    """Answers questions about a template by rendering sample conversations with it."""

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        names_tools = with_tools and "tools" in template.source(with_tools=True)
        self.reads_tools = names_tools and self._tools_change_the_prompt()
        self._tools = [_sample_tool(description="?")] if self.reads_tools else None

    def shows(self, messages: list[Json], times: int = 1) -> bool | None:
        """Return whether the sample text is in the prompt this many times, or None if the template refuses."""
        text = self._template.trial(messages, self._tools)
        return None if text is None else text.count(_SAMPLE) >= times

    def drops_calls(self) -> bool:
        shown = self.shows(_sample_calls([_SAMPLE], result=_SAMPLE), times=2)
        if shown is None:  # The calls are to blame if the template takes a conversation without any.
            return self.shows([_QUESTION, _ANSWER, _QUESTION]) is not None
        return not shown

    def drops_second_call(self) -> bool:
        return self.shows(_sample_calls(["?", _SAMPLE], result="!")) is False

    def drops_later_system_message(self) -> bool:
        system = {"role": "system", "content": _SAMPLE}
        return self.shows([system, _QUESTION, _ANSWER, system, _QUESTION], times=2) is False

    def needs_alternating_turns(self) -> bool:
        return self.shows([_QUESTION, _QUESTION]) is None and self.shows([_QUESTION]) is not None

    def shows_role(self, role: str) -> bool:
        return bool(self.shows([_QUESTION, _ANSWER, {"role": role, "content": _SAMPLE}]))

    def shows_reasoning(self) -> bool:
        return bool(self.shows([_QUESTION, _ANSWER | {"reasoning_content": _SAMPLE}]))

    def needs_descriptions(self) -> bool:
        return self._template.trial([_QUESTION], [_sample_tool()]) is None

    def _tools_change_the_prompt(self) -> bool:
        with_tools = self._template.trial([_QUESTION], [_sample_tool(description="?")])
        without = self._template.trial([_QUESTION], None)
        if without is None:  # It needs more than a sample has, such as a variable, and so cannot be tested.
            return True
        return with_tools not in (None, without)


def _sample_tool(name: str = "f", **more: str) -> Json:
    parameters = {"type": "object", "properties": {"p": {"type": "string", "description": "?"}}, "required": ["p"]}
    return {"type": "function", "function": {"name": name, **more, "parameters": parameters}}


def _sample_calls(arguments: list[str], result: str) -> list[Json]:
    """Return a conversation with a call for each of `arguments`, and their results."""
    calls: list[Json] = [
        {"id": f"{index:09}", "type": "function", "function": {"name": "f", "arguments": {"p": argument}}}
        for index, argument in enumerate(arguments)
    ]
    results = [{"role": "tool", "content": result, "tool_call_id": call["id"]} for call in calls]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _described(function: Json) -> Json:
    return {"name": function["name"], "description": ""} | function


def _with_tools_inside(messages: list[Json], tools: list[Json], samples: _Samples, form: ToolFormat) -> list[Json]:
    """Put the tools in a field of the system message if the template reads one, and otherwise in its text."""
    has_system = messages[0]["role"] in ("system", "developer")
    system, *others = messages if has_system else [_DEFAULT_SYSTEM_MESSAGE, *messages]
    sample_fields = _tool_fields([_sample_tool(_SAMPLE, description="?")])
    for sample_field, field in zip(sample_fields, _tool_fields(tools), strict=True):
        if samples.shows([_DEFAULT_SYSTEM_MESSAGE | sample_field, _QUESTION]):
            return [system | field, *others]

    paragraphs = [
        history.text_of(system),
        "These are the tools that you can call, each with the JSON schema of its arguments:",
        "\n".join(json_text(tool["function"]) for tool in tools),
        "Write a call in exactly this form:",
        form.write([FunctionCall("tool_name", {"argument_name": "value"})]),
    ]
    described = [system | {"content": history.join_paragraphs(*paragraphs)}, *others]
    drops_system_message = samples.shows([{"role": "system", "content": _SAMPLE}, _QUESTION]) is False
    return history.system_into_user(described) if drops_system_message else described


def _tool_fields(tools: list[Json]) -> list[Json]:
    """Return the system message's field for the tools as GLM-4 takes it, as Phi-4-mini does, and as OLMo 3 does."""
    functions = [tool["function"] for tool in tools]
    return [{"tools": tools}, {"tools": json_text(functions)}, {"functions": json_text(tools)}]


def _with_user_turns_joined(messages: list[Json]) -> list[Json]:
    """Join the user's messages that follow each other. Coding agents send their context as such a message."""
    joined = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "user" and len(run) > 1:
            run = [{"role": "user", "content": [part for message in run for part in _parts(message)]}]
        joined += run
    return joined


def _parts(message: Json) -> list[Json]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_calls_as_text(messages: list[Json], reply_format: ReplyFormat) -> list[Json]:
    """Write past calls into their messages' content, and give each result the name of its function.

    Reasoning is written too, if no user has spoken since: the model is still working on what it thought of.
    """
    tool_format = reply_format.calls or PLAIN_CALLS
    last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    names: dict[str | None, str] = {}
    written = []
    for index, message in enumerate(messages):
        if "tool_calls" not in message:
            name = names.get(message.get("tool_call_id")) if message["role"] == "tool" else None
            written.append({"name": name} | message if name else message)
            continue
        names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if reply_format.thinking and index > last_question:
            message = _with_reasoning_as_text(message, reply_format.thinking)
        calls = [FunctionCall(**call["function"]) for call in message["tool_calls"]]
        written += tool_format.as_messages(history.text_of(message), calls)
    return written


def _with_results_as(role: str, messages: list[Json]) -> list[Json]:
    """Give the tools' results another role. As the user's, they join those next to them, since turns must alternate."""
    if role != "user":
        trusted_role = from_template(role)  # A template may make a control token of it.
        return [message | {"role": trusted_role} if message["role"] == "tool" else message for message in messages]
    joined = []
    for _, group in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):
            run = [{"role": "user", "content": _joined_content(run)}]
        joined += run
    return joined


def _joined_content(messages: list[Json]) -> str | list[Json]:
    """Join the contents of users' and tools' messages. The result is a list of parts only if it has pictures."""
    parts: list[Json] = []
    for message in messages:
        label = "\n\n" if parts else ""
        if message["role"] == "tool":
            label += f"Result of {message.get('name', 'the tool')}:\n"
        parts += [{"type": "text", "text": label}, *history.parts_of(message)]
    if any(map(history.has_pictures, messages)):
        return parts
    return "".join(part["text"] for part in parts)


def _with_text_as_reasoning(message: Json) -> Json:
    """Move the content of a message with calls to the end of its reasoning."""
    if not ("tool_calls" in message and message["content"]):
        return message
    texts = [message.get("reasoning_content"), history.text_of(message)]
    return message | {"content": "", "reasoning_content": "\n\n".join(filter(None, texts))}


def _with_reasoning_as_text(message: Json, markers: tuple[str, str]) -> Json:
    """Move a message's reasoning to the start of its content, between `markers`."""
    if not (message["role"] == "assistant" and "reasoning_content" in message):
        return message
    opener, closer = map(from_template, markers)
    moved = message | {"content": concatenate([opener, message["reasoning_content"], closer, history.text_of(message)])}
    del moved["reasoning_content"]
    return moved
