"""Calls with a tag for each argument, as Qwen3.5, Qwen3-Coder and Nemotron 3 write them: the grammar for them."""

from tokenplane import checks
from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.decoding.schemas import Schema, check_complexity
from tokenplane_engine.frontends.openai.lark import Lark, quote
from tokenplane_engine.frontends.openai.parameters import Parameters, listed_values, named_types
from tokenplane_engine.frontends.openai.tool_formats import Functions
from tokenplane_engine.params import MAX_GRAMMAR_LENGTH

VALUE_END = "\n</parameter>\n"
_SHARED = ("$defs", "definitions", "x-guidance")


class XmlCalls:
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)

    def grammar(self, lark: Lark, functions: Functions, *, several: bool) -> str:
        any_text = lark.through(VALUE_END)
        call = lark.rule(" | ".join(_function(lark, name, own, any_text) for name, own in functions.items()))
        one = f"{call} {lark.marker(self.closer)}"
        return f'{one} ("\\n" {lark.marker(self.opener)} {one})*' if several else one


def _function(lark: Lark, name: str, parameters: Parameters, any_text: str) -> str:
    check_complexity(parameters.schema)
    required = parameters.required
    parts = [quote(f"\n<function={name}>\n")]
    for key, own in parameters.properties.items():
        forms = parameters.describe(key).text_forms
        if forms:
            value = " | ".join(rule for form in forms for rule in _text_rules(lark, form, any_text))
        else:
            wanted = _SHARED if "$ref" in str(own) else ("x-guidance",)
            shared = {part: parameters.schema[part] for part in wanted if part in parameters.schema}
            value = f"{json_rule(shared | (own if isinstance(own, dict) else {'allOf': [own]}))} {quote(VALUE_END)}"
        tag = quote(f"<parameter={key}>\n")
        parts.append(f"({tag} ({value}))" + ("" if key in required else "?"))
        checks.require(sum(map(len, parts)) <= MAX_GRAMMAR_LENGTH, f"the parameters of {name} are too large to enforce")
    return " ".join([*parts, quote("</function>\n")])


def _text_rules(lark: Lark, form: Schema, any_text: str) -> list[str]:
    """The rules for a value with no quotes, and its closer."""
    values = listed_values(form)
    if values:
        return [quote(("null" if value is None else value) + VALUE_END) for value in values]
    rules = [quote("null" + VALUE_END)] if "null" in named_types(form) else []
    if "string" in named_types(form):
        is_limited = "minLength" in form or "maxLength" in form
        lengths = form.get("minLength", 0), form.get("maxLength")
        rules.append(lark.text_through(VALUE_END, *lengths) if is_limited else any_text)
    return rules
