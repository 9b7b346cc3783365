"""Describes the format of tool calls with a tag for each argument, as Qwen3.5 and Nemotron 3 write them."""

from tokenplane import checks
from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.decoding.schemas import Schema, check_complexity
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar, quote
from tokenplane_engine.frontends.openai.tool_formats import Functions
from tokenplane_engine.frontends.openai.tool_parameters import Parameters, listed_values, named_types
from tokenplane_engine.params import MAX_GRAMMAR_LENGTH

VALUE_END = "\n</parameter>\n"
_ROOT_KEYWORDS = ("$defs", "definitions", "x-guidance")


class XmlCalls:
    """Writes each call as `<function=NAME>`, with a `<parameter=KEY>` element for each argument."""

    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        """Return the expression for all that follows the first opener."""
        any_text = lark.through(VALUE_END)
        calls = [_function(lark, name, parameters, any_text) for name, parameters in functions.items()]
        call = lark.rule(" | ".join(calls))
        one = f"{call} {lark.marker(self.closer)}"
        return f'{one} ("\\n" {lark.marker(self.opener)} {one})*' if several else one


def _function(lark: LarkGrammar, name: str, parameters: Parameters, any_text: str) -> str:
    check_complexity(parameters.schema)
    required = parameters.required
    parts = [quote(f"\n<function={name}>\n")]
    for key, schema in parameters.properties.items():
        forms = parameters.describe(key).text_forms
        if forms:
            value = " | ".join(rule for form in forms for rule in _text_rules(lark, form, any_text))
        else:
            value = f"{json_rule(_standalone(schema, parameters.schema))} {quote(VALUE_END)}"
        tag = quote(f"<parameter={key}>\n")
        element = f"({tag} ({value}))"
        parts.append(element if key in required else f"{element}?")
        checks.require(sum(map(len, parts)) <= MAX_GRAMMAR_LENGTH, f"the parameters of {name} are too large to enforce")
    return " ".join([*parts, quote("</function>\n")])


def _standalone(schema: object, root: Schema) -> Schema:
    """Return one parameter's schema, with the definitions and options that it needs from its function's."""
    keywords = _ROOT_KEYWORDS if "$ref" in str(schema) else ("x-guidance",)
    inherited = {keyword: root[keyword] for keyword in keywords if keyword in root}
    return inherited | (schema if isinstance(schema, dict) else {"allOf": [schema]})


def _text_rules(lark: LarkGrammar, form: Schema, any_text: str) -> list[str]:
    """Return the expressions for a value that is written without quotes, each with the closing tag."""
    values = listed_values(form)
    if values:
        return [quote(("null" if value is None else value) + VALUE_END) for value in values]
    rules = [quote("null" + VALUE_END)] if "null" in named_types(form) else []
    if "string" in named_types(form):
        is_limited = "minLength" in form or "maxLength" in form
        lengths = form.get("minLength", 0), form.get("maxLength")
        rules.append(lark.text_through(VALUE_END, *lengths) if is_limited else any_text)
    return rules
