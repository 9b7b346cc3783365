"""Calls with a tag for each argument, as Qwen3.5, Qwen3-Coder and Nemotron 3 write them.

A string has no quotes there, so only the schema can tell the text "7" from the number.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenplane import checks
from tokenplane_engine.api.lark import Lark, quote
from tokenplane_engine.api.tool_formats import JSON, Schemas, ToolCall, expect
from tokenplane_engine.decoding.grammar import check_complexity, json_rule
from tokenplane_engine.params import MAX_GRAMMAR_LENGTH

_PARAMETER = re.compile(r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(<parameter=|</function>))", re.DOTALL)
_END = "\n</parameter>\n"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_SHARED = ("$defs", "definitions", "x-guidance")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


class XmlCalls:
    opener = "<tool_call>"
    markers = (opener, "</tool_call>")

    def read(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        head = expect(r"\s*<function=([^>\n]*)>", text, at)
        if head[1] not in schemas:
            raise ValueError("no known function")
        schema, arguments, at = schemas[head[1]], {}, head.end()
        while match := _PARAMETER.match(text, at):
            arguments[match[1]], at = _value(match[2], _properties(schema).get(match[1]), schema), match.end()
        return [ToolCall(head[1], arguments)], expect(r"\s*</function>\s*(</tool_call>|\Z)", text, at).end()

    def grammar(self, lark: Lark, schemas: Schemas, *, several: bool) -> str:
        text = lark.through(_END)
        call = lark.rule(" | ".join(_function(name, schema, text) for name, schema in schemas.items()))
        one = f"{call} {lark.marker('</tool_call>')}"
        return f'{one} ("\\n" {lark.marker(self.opener)} {one})*' if several else one


def _function(name: str, schema: Mapping[str, Any], text: str) -> str:
    check_complexity(schema)
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    parts = [quote(f"\n<function={name}>\n")]
    for key, own in _properties(schema).items():
        if _is_free_text(own):
            value = text
        elif words := _words(own):
            value = "(" + " | ".join(quote(word + _END) for word in words) + ")"
        else:
            wanted = _SHARED if "$ref" in str(own) else ("x-guidance",)
            shared = {part: schema[part] for part in wanted if part in schema}
            value = f"{json_rule(shared | (own if isinstance(own, dict) else {'allOf': [own]}))} {quote(_END)}"
        tag = quote(f"<parameter={key}>\n")
        parts.append(f"({tag} {value})" + ("" if key in required else "?"))
        checks.require(sum(map(len, parts)) <= MAX_GRAMMAR_LENGTH, f"the parameters of {name} are too large to enforce")
    return " ".join([*parts, quote("</function>\n")])


def _value(text: str, own: Any, root: Mapping[str, Any]) -> Any:
    if _is_free_text(own) or text in _words(own):
        return text
    try:
        value = JSON.decode(_PYTHON.get(text.strip(), text))
    except ValueError:
        return text
    types, kind = _types(own, root), _TYPES.get(type(value), "object")
    fits = kind in types or (kind == "integer" and "number" in types)
    return text if "string" in types and not fits else value


def _types(own: Any, root: Mapping[str, Any]) -> set[str]:
    """The types that a schema names, through its unions and references."""
    types: set[str] = set()
    pending, followed = [own], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        types.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
        pending += [other for key in ("anyOf", "oneOf", "allOf") for other in _listed(schema.get(key))]
        if (reference := str(schema.get("$ref"))) not in followed:
            followed.add(reference)
            pending.append(root)
            for step in reference.split("/")[1:] or [""]:
                pending[-1] = pending[-1].get(step) if isinstance(pending[-1], dict) else None
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _is_free_text(own: Any) -> bool:
    return isinstance(own, dict) and own.get("type") == "string" and own.keys() - _ANNOTATIONS == {"type"}


def _words(own: Any) -> list[str]:
    """The values of an enumeration of strings."""
    words = own.get("enum") if isinstance(own, dict) else None
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else []
