"""Builds the grammar of arguments that are not written as one JSON object, parameter by parameter."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenplane import checks
from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.decoding.schemas import Schema
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar
from tokenplane_engine.frontends.openai.tool_parameters import Parameters, listed_values, named_types
from tokenplane_engine.params import MAX_GRAMMAR_LENGTH

_ROOT_KEYWORDS = ("$defs", "definitions", "x-guidance")


class Member(NamedTuple):
    """Holds the expression for one key with its value."""

    expression: str
    is_required: bool


def members_rule(lark: LarkGrammar, name: str, members: Iterable[Member], separator: str = "") -> str:
    """Match the members in their order, with `separator` between them. `name` is their function's."""
    listed = []
    length = 0
    for member in members:
        length += len(member.expression)
        checks.require(length <= MAX_GRAMMAR_LENGTH, f"the parameters of {name} are too large to enforce")
        listed.append(member)
    if not separator:
        return " ".join(f"({expression})" if required else f"({expression})?" for expression, required in listed)

    # Going backwards, `first` matches the remaining members if none came before them, and `later` if one did.
    first = later = ""
    for expression, is_required in reversed(listed):
        rule = lark.rule(expression)
        if is_required:
            first = f"{rule} {later}"
            later = lark.rule(f"{separator} {rule} {later}")
        else:
            first = lark.rule(f"{rule} {later} | {first}")
            later = lark.rule(f"({separator} {rule})? {later}")
    return first


def json_value(schema: object, root: Schema) -> str:
    """Match one parameter's value as JSON."""
    return json_rule(standalone(schema, root))


def standalone(schema: object, root: Schema) -> Schema:
    """Return one parameter's schema, with the definitions and options that it needs from its function's."""
    keywords = _ROOT_KEYWORDS if "$ref" in str(schema) else ("x-guidance",)
    inherited = {keyword: root[keyword] for keyword in keywords if keyword in root}
    return inherited | (schema if isinstance(schema, dict) else {"allOf": [schema]})


def tagged_value(lark: LarkGrammar, parameters: Parameters, key: str, end: str) -> str:
    """Match a value and the tag `end` after it. A string has no quotes, where its schema can be enforced so."""
    forms = parameters.describe(key).text_forms
    if not forms:
        return f"{json_value(parameters.properties[key], parameters.schema)} {lark.marker(end)}"
    null = [lark.literal_through("null", end)] if allows_null(forms) else []
    return f"({' | '.join([*strings_through(lark, forms, end), *null])})"


def strings_through(lark: LarkGrammar, forms: Sequence[Schema], end: str) -> list[str]:
    """Return the expressions for the strings that `forms` allow, with nothing escaped and each followed by `end`."""
    rules = []
    for form in forms:
        values = listed_values(form)
        if values:
            rules += [lark.literal_through(value, end) for value in values if value is not None]
        elif "string" in named_types(form) and ("minLength" in form or "maxLength" in form):
            rules.append(lark.text_through(end, form.get("minLength", 0), form.get("maxLength")))
        elif "string" in named_types(form):
            rules.append(lark.through(end))
    return rules


def allows_null(forms: Sequence[Schema]) -> bool:
    """Return whether one of a parameter's text forms is null."""
    return any(None in listed_values(form) if listed_values(form) else "null" in named_types(form) for form in forms)
