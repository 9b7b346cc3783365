"""Reads the tools of one request: which the model is shown, which it may call, and whether it must."""

from typing import Any

import attrs

from tokenplane import InvalidInputError
from tokenplane_engine.decoding.schemas import best_effort
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar
from tokenplane_engine.frontends.openai.lark_regex import lark_regex
from tokenplane_engine.frontends.openai.reply_format import ReplyFormat
from tokenplane_engine.frontends.openai.schema import ChatBody, CustomTool, Function, Tool, ToolChoice, check_schema
from tokenplane_engine.frontends.openai.tool_formats import PLAIN_CALLS, Functions, ToolFormat
from tokenplane_engine.frontends.openai.tool_parameters import Parameters

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
CUSTOM_INPUT = "input"
"""A custom tool is shown to the model as a function with this one parameter."""


@attrs.frozen(kw_only=True)
class Tools:
    """Holds a request's tools, and the rules for calling them."""

    format: ToolFormat
    definitions: list[dict[str, Any]]
    """Every tool, as the chat template takes it."""
    functions: Functions
    """The functions that may be called."""
    custom: frozenset[str]
    """The names of the tools that take text, and not JSON."""
    required: bool
    """Whether the reply must be a call."""
    is_enforced: bool
    """Whether a grammar holds the calls to their schemas."""
    several: bool
    """Whether one reply may make more than one call."""

    def calls_grammar(self, lark: LarkGrammar) -> str:
        """Return the rule for the calls, after their first opener."""
        return lark.rule(self.format.grammar(lark, self.functions, several=self.several))

    def reply_grammar(self, lark: LarkGrammar, calls: str, answer: str | None) -> str:
        """Return the expression for a reply. `answer` matches a reply with no call, and None allows any text."""
        opener = self.format.opener
        only_calls = f"{self.format.reply_start} {lark.marker(opener)} {calls}"
        if self.required:
            return only_calls
        if answer:
            return f"{only_calls} | {answer}"
        if not opener:
            return f"{calls} | {lark.not_starting_with(self.format.unmarked_starts(self.functions))}"
        return f"{lark.through(opener)} {calls} | {lark.before(opener)}"


def offered_tools(body: ChatBody, reply_format: ReplyFormat) -> Tools | None:
    """Return the request's tools, or None if the model may call none."""
    if body.tools and body.functions:
        raise ApiError(400, "tools and functions cannot both be set: use tools", "functions")
    param = "functions" if body.functions else "tools"
    given = [*body.functions, *(_function(tool, f"tools[{index}]") for index, tool in enumerate(body.tools))]
    functions = {function.name: function for function in given}
    if len(functions) < len(given):
        raise ApiError(400, f"two {param} have the same name", param)
    mode, names = _read_choice(body, list(functions))
    if mode == "none" or not names:
        return None
    is_required = mode in ("required", "named")
    if reply_format.calls is None and not is_required:
        message = (
            "this model's chat template has no tool calls in a known format, so the model cannot choose whether to "
            'call one: set tool_choice to "required" (in the Messages API, "any"), a named tool or "none"'
        )
        raise ApiError(400, message, param)
    check_schema([function.parameters for function in given], param)
    is_limited = len(set(names)) < len(functions) or any(function.strict for function in given)
    lark_tools = {tool.custom.name for tool in body.tools if tool.custom and _has_lark_grammar(tool)}
    return Tools(
        format=reply_format.calls or PLAIN_CALLS,
        definitions=[_definition(function, hides_pattern=function.name in lark_tools) for function in given],
        functions={name: Parameters(_schema(functions[name])) for name in names},
        custom=frozenset(tool.custom.name for tool in body.tools if tool.type == "custom" and tool.custom),
        required=is_required,
        is_enforced=mode != "auto" or is_limited or body.response_format.type != "text",
        several=body.parallel_tool_calls and mode != "named" and not body.functions,
    )


def _read_choice(body: ChatBody, offered: list[str]) -> tuple[str, list[str]]:
    """Return the mode, which is none, auto, required or named, and the names that may be called."""
    param = "tool_choice"
    choice = body.tool_choice
    if body.function_call is not None:
        param = "function_call"
        legacy = body.function_call
        choice = legacy if isinstance(legacy, str) else ToolChoice(type="function", function=legacy)

    if isinstance(choice, str):
        if choice not in ("none", "auto", "required"):
            raise ApiError(400, f"{param} must be none, auto, required or an object, not {choice!r:.40}", param)
        mode = choice
        names = offered
    elif choice.type != "allowed_tools":
        mode = "named"
        names = [_function(choice, param).name]
    elif choice.allowed_tools:
        mode = choice.allowed_tools.mode
        names = [_function(tool, "tool_choice.allowed_tools.tools").name for tool in choice.allowed_tools.tools]
    else:
        raise ApiError(400, "tool_choice.allowed_tools is required", param, "missing_required_parameter")

    missing = [name for name in names if name not in offered]
    if missing:
        raise ApiError(400, f"{param} names {missing[0]}, which is not in tools", param)
    if mode == "required" and not names:
        raise ApiError(400, f"{param} requires a call, but there is no tool to call", param)
    return mode, names


def _function(tool: Tool | ToolChoice, place: str) -> Function:
    if tool.type == "function" and tool.function:
        return tool.function
    if tool.type == "custom" and tool.custom:
        return _custom_as_function(tool.custom, place)
    raise ApiError(400, f"{place}.{tool.type} is required", f"{place}.{tool.type}", "missing_required_parameter")


def _custom_as_function(tool: CustomTool, place: str) -> Function:
    grammar = tool.format and tool.format.grammar
    if not grammar:
        return Function(name=tool.name, description=tool.description, parameters=_input_schema(), strict=False)
    description = tool.description
    if grammar.syntax == "regex":
        pattern = grammar.definition.removeprefix("^").removesuffix("$")
    else:
        try:
            pattern = lark_regex(grammar.definition)
        except InvalidInputError as error:
            message = f"{place}: a custom tool's Lark grammar cannot be enforced: {error}"
            raise ApiError(400, message, f"{place}.custom.format", "unsupported_value") from None
        note = f"The {CUSTOM_INPUT} follows this Lark grammar:\n{grammar.definition}"
        description = f"{description}\n{note}" if description else note
    parameters = _input_schema(pattern=f"^(?:{pattern})$")
    return Function(name=tool.name, description=description, parameters=parameters, strict=True)


def _input_schema(**keywords: str) -> dict[str, Any]:
    properties = {CUSTOM_INPUT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_INPUT], "additionalProperties": False}


def _has_lark_grammar(tool: Tool) -> bool:
    grammar = tool.custom.format.grammar if tool.custom and tool.custom.format else None
    return tool.type == "custom" and grammar is not None and grammar.syntax == "lark"


def _definition(function: Function, *, hides_pattern: bool) -> dict[str, Any]:
    """`hides_pattern` is for a tool whose description has its grammar, which is far easier to read."""
    shown = function.model_dump(exclude_none=True, exclude={"strict"})
    if hides_pattern:
        shown["parameters"] = _input_schema()
    return {"type": "function", "function": shown}


def _schema(function: Function) -> dict[str, Any]:
    schema = (function.parameters or _NO_ARGUMENTS) | {"type": "object"}
    return schema if function.strict else best_effort(schema)
