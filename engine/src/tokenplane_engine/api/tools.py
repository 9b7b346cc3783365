"""The tools of one request: which the model is shown, which it may call, and whether it must."""

from typing import Any

import attrs

from tokenplane_engine.api.dialect import Dialect
from tokenplane_engine.api.errors import ApiError
from tokenplane_engine.api.lark import Lark
from tokenplane_engine.api.schema import ChatBody, Function, check_schema_size
from tokenplane_engine.api.tool_formats import Schemas, ToolFormat

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_BEST_EFFORT = {"x-guidance": {"lenient": True, "coerce_one_of": True}}
"""Keywords that cannot be enforced are passed over, unless the function is strict."""


@attrs.frozen(kw_only=True)
class Tools:
    format: ToolFormat
    definitions: list[dict[str, Any]]
    """For the template."""
    schemas: Schemas
    """Those that may be called."""
    required: bool
    bound: bool
    """Whether a call that the model is free not to make must still keep to the schemas."""
    several: bool

    def grammar(self, lark: Lark, answer: str | None) -> str | None:
        """The replies that are allowed, or None for any. `answer` is the rule for one that makes no call."""
        if not (self.required or self.bound or answer):
            return None
        opener, calls = self.format.opener, self.format.grammar(lark, self.schemas, several=self.several)
        if self.required or answer:
            return f"{lark.marker(opener)} {calls}" + ("" if self.required else f" | {answer}")
        if not opener:
            return rf"{calls} | /\s*([^{{\s](?s:.*))?/"
        return f"{lark.through(opener)} {calls} | {lark.before(opener)}"


def offered_tools(body: ChatBody, dialect: Dialect) -> Tools | None:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise ApiError(400, "two tools have the same name", "tools")
    mode, names = _read_choice(body)
    if missing := [name for name in names if name not in functions]:
        raise ApiError(400, f"tool_choice names {missing[0]}, which is not in tools", "tool_choice")
    if mode == "required" and not names:
        raise ApiError(400, "tool_choice requires a call, but there is no tool to call", "tool_choice")
    if mode == "none" or not names:
        return None
    if dialect.calls is None:
        raise ApiError(400, "this model's chat template has no tool calls in a known format", "tools")
    check_schema_size([function.parameters for function in functions.values()], "tools")
    is_named = not isinstance(body.tool_choice, str) and body.tool_choice.type == "function"
    return Tools(
        format=dialect.calls,
        definitions=[tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in body.tools],
        schemas={name: _schema(functions[name]) for name in names},
        required=mode == "required",
        bound=len(set(names)) < len(functions) or any(function.strict for function in functions.values()),
        several=body.parallel_tool_calls and not is_named,
    )


def _read_choice(body: ChatBody) -> tuple[str, list[str]]:
    choice = body.tool_choice
    if isinstance(choice, str):
        if choice not in ("none", "auto", "required"):
            raise ApiError(
                400, f"tool_choice must be none, auto, required or an object, not {choice!r:.40}", "tool_choice"
            )
        return choice, [tool.function.name for tool in body.tools]
    if choice.type == "function" and choice.function:
        return "required", [choice.function.name]
    if choice.type == "allowed_tools" and choice.allowed_tools:
        return choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    raise ApiError(400, f"tool_choice.{choice.type} is required", "tool_choice", "missing_required_parameter")


def _schema(function: Function) -> dict[str, Any]:
    return (function.parameters or _NO_ARGUMENTS) | {"type": "object"} | ({} if function.strict else _BEST_EFFORT)
