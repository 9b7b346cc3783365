"""Describes the formats of tool calls that read like a programming language: a name, then keys with no quotes."""

import re
from collections.abc import Sequence

from tokenplane_engine.decoding.schemas import Schema, as_mapping, check_complexity
from tokenplane_engine.frontends.openai.argument_grammar import (
    Member,
    allows_null,
    json_value,
    members_rule,
    standalone,
    strings_through,
)
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar, quote
from tokenplane_engine.frontends.openai.tool_formats import FunctionCall, Functions, ToolFormat, json_text
from tokenplane_engine.frontends.openai.tool_parameters import ANNOTATIONS, Parameters
from tokenplane_engine.text.template_text import concatenate, from_template

_PLAIN_ARRAY = {"type", "items"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_DEEPEST = 8
"""Values that are nested deeper than this are enforced as JSON."""


def _spell_key(key: str) -> str:
    """Return a key as it is if it is a name, and otherwise in quotes."""
    return key if re.fullmatch(r"[\w-]+", key) else json_text(key)


class PythonCalls(ToolFormat):
    """Writes each call as `NAME(key=value)` on a line of its own, as OLMo 3 does. The values are JSON."""

    opener = "<function_calls>"
    closer = "</function_calls>"
    result_role = "environment"

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        call = lark.rule(" | ".join(self._call(lark, name, parameters) for name, parameters in functions.items()))
        more = rf'("\n" {call})*' if several else ""
        return f"{call} {more} {lark.marker(self.closer)}"

    def write(self, calls: Sequence[FunctionCall]) -> str:
        lines = []
        for name, arguments in calls:
            if isinstance(arguments, dict):
                arguments = ", ".join(f"{_spell_key(key)}={json_text(value)}" for key, value in arguments.items())
            lines.append(f"{name}({arguments})")
        return concatenate([from_template(self.opener), "\n".join(lines), from_template(self.closer)])

    def _call(self, lark: LarkGrammar, name: str, parameters: Parameters) -> str:
        check_complexity(parameters.schema)
        required = parameters.required
        members = (
            Member(f"{quote(_spell_key(key) + '=')} {json_value(schema, parameters.schema)}", key in required)
            for key, schema in parameters.properties.items()
        )
        return f'{quote(name + "(")} {members_rule(lark, name, members, quote(", "))} ")"'


class GemmaCalls(ToolFormat):
    """Writes each call as `call:NAME{key:value}`, as Gemma 4 does. A string is between two markers, with no escapes."""

    opener = "<|tool_call>"
    closer = "<tool_call|>"
    string_marker = '<|"|>'
    inner_markers = (string_marker,)
    end_marker = "<|tool_response>"
    has_text_beside_calls = False  # The template would put it after the results, and end the model's turn there.

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        calls = []
        for name, parameters in functions.items():
            check_complexity(parameters.schema)
            calls.append(f"{quote(name)} {self._object(lark, name, parameters, depth=0)}")
        one = f'"call:" {lark.rule(" | ".join(calls))} {lark.marker(self.closer)}'
        return f"{one} ({lark.marker(self.opener)} {one})*" if several else one

    def _object(self, lark: LarkGrammar, name: str, parameters: Parameters, depth: int) -> str:
        required = parameters.required
        members = (
            Member(f"{quote(_spell_key(key) + ':')} {self._value(lark, name, parameters, key, depth)}", key in required)
            for key in sorted(parameters.properties, key=str.lower)  # The template sorts them, so the model does too.
        )
        return f'"{{" {members_rule(lark, name, members, quote(","))} "}}"'

    def _value(self, lark: LarkGrammar, name: str, parameters: Parameters, key: str, depth: int) -> str:
        """Match a value in Gemma's notation, or as JSON if its schema has a keyword that only JSON's grammar knows."""
        forms = parameters.describe(key).text_forms
        if forms:
            marker = lark.marker(self.string_marker)
            choices = [f"{marker} {rest}" for rest in strings_through(lark, forms, self.string_marker)]
            if allows_null(forms):
                choices += ['"null"', '"None"']
            return f"({' | '.join(choices)})"

        root = parameters.schema
        schema = parameters.properties[key]
        if depth < _DEEPEST and _is_plain(schema, "array", "items", _PLAIN_ARRAY):
            holder = Parameters(standalone({"properties": {"item": schema["items"]}}, root))
            item = lark.rule(self._value(lark, name, holder, "item", depth + 1))
            return f'"[" ({item} ("," {item})*)? "]"'
        if depth < _DEEPEST and _is_plain(schema, "object", "properties", _PLAIN_OBJECT):
            inner = Parameters(standalone(schema, root))
            if inner.required <= inner.properties.keys():
                return self._object(lark, name, inner, depth + 1)
        return json_value(schema, root)


def _is_plain(schema: Schema, kind: str, contents: str, keywords: set[str]) -> bool:
    """Return whether a schema has the type `kind`, describes its `contents`, and has no other keywords than these."""
    schema = as_mapping(schema)
    is_described = schema.get("type") == kind and bool(as_mapping(schema.get(contents)))
    return is_described and schema.keys() - ANNOTATIONS <= keywords
