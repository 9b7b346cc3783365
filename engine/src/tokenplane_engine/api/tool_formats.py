"""The ways in which models write a call as JSON: how each is read, and the grammar that forces it."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import attrs

from tokenplane_engine.api.lark import Lark, quote
from tokenplane_engine.decoding.grammar import json_rule

Schemas = Mapping[str, Mapping[str, Any]]
"""The schema of each function's arguments, by its name."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ToolFormat(Protocol):
    @property
    def opener(self) -> str:
        """What a call starts with. If it is empty, the whole reply is either calls or text."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All that may be special tokens."""

    def read(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        """The calls that follow an opener, and where they end. Raises `ValueError` if there is none."""

    def grammar(self, lark: Lark, schemas: Schemas, *, several: bool) -> str:
        """All that follows the first opener."""


def _not_finite(text: str) -> float:
    raise ValueError(text)


def _float(text: str) -> float:
    return _not_finite(text) if abs(value := float(text)) == float("inf") else value


# Not strict, since models put raw line breaks in strings.
JSON = json.JSONDecoder(strict=False, parse_constant=_not_finite, parse_float=_float)


def expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if not (match := re.compile(pattern, re.DOTALL).match(text, at)):
        raise ValueError(f"no {pattern} at {at}")
    return match


def _call(name: Any, arguments: Any, schemas: Schemas) -> ToolCall:
    arguments = JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name in schemas and isinstance(arguments, dict)):
        raise ValueError("no call of a known function")
    return ToolCall(name, arguments)


@attrs.frozen(kw_only=True)
class JsonCalls:
    """Objects with a name and arguments: each between markers of its own, or all in one list."""

    opener: str = ""
    closer: str = ""
    padding: str = ""
    listed: bool = False
    key: str = "arguments"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def read(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        value, at = JSON.raw_decode(text, expect(r"\s*", text, at).end())
        objects = value if isinstance(value, list) else [value]
        if not (objects and all(isinstance(one, dict) for one in objects)):
            raise ValueError("no object")
        absent: Any = {} if self.opener else None  # With no marker, only its arguments tell a call from an answer.
        calls = [
            _call(one.get("name"), one.get("arguments", one.get("parameters", absent)), schemas) for one in objects
        ]
        return calls, expect(rf"\s*({re.escape(self.closer) or '[;,]?'}|\Z)", text, at).end()

    def grammar(self, lark: Lark, schemas: Schemas, *, several: bool) -> str:
        # The lexer takes the longest match, so as one literal this would shut out an answer in JSON that starts alike.
        words = {name: ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self.key}"', ": "] for name in schemas}
        heads = {name: " ".join(map(quote, words[name])) for name in schemas}
        call = lark.rule(" | ".join(f'{heads[name]} {json_rule(schema)} "}}"' for name, schema in schemas.items()))
        if self.listed:
            more = f'(", " {call})*' if several else ""
            return f'" "? "[" {call} {more} "]" {lark.marker(self.closer)}'
        padding = quote(self.padding) if self.padding else ""
        one = f"{padding} {call} {padding} {lark.marker(self.closer)}"
        return f"{one} ({padding} {lark.marker(self.opener)} {one})*" if several and self.opener else one


class NamedCalls:
    """Mistral's later format: the name as text, and then the arguments as JSON."""

    opener = "[TOOL_CALLS]"
    markers = (opener, "[CALL_ID]", "[ARGS]")

    def read(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        head = expect(r"\s*([^\s\[]+)\s*(\[CALL_ID\]\w*)?\[ARGS\]\s*", text, at)
        arguments, at = JSON.raw_decode(text, head.end())
        return [_call(head[1], arguments, schemas)], at

    def grammar(self, lark: Lark, schemas: Schemas, *, several: bool) -> str:
        middle = lark.marker("[ARGS]")
        call = lark.rule(" | ".join(f"{quote(name)} {middle} {json_rule(schema)}" for name, schema in schemas.items()))
        return f"{call} ({lark.marker(self.opener)} {call})*" if several else call
