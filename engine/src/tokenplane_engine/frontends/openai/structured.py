"""Reads what a request's output must match, from `response_format`, `structured_outputs` or `grammar`."""

import json
import re
from typing import Any

from tokenplane_engine.decoding.schemas import best_effort, check_complexity
from tokenplane_engine.frontends.openai.bounds import check_containers
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.lark_grammar import quote
from tokenplane_engine.frontends.openai.schema import (
    Body,
    ResponseFormat,
    StructuredOutputs,
    check_schema,
    parse_json,
)

MAX_CHOICE_CHARACTERS = 1 << 16
MAX_GBNF_RULES = 256
"""llguidance translates GBNF in Python, in time that grows with the rules times the characters."""
MAX_INLINE_SCHEMAS = 64

_UNSUPPORTED_OPTIONS = ("structural_tag", "whitespace_pattern", "disable_additional_properties")
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)

Schema = dict[str, Any]


def output_structure(body: Body) -> tuple[Schema | None, str | None]:
    """Return the JSON schema and the Lark grammar that the output must match. At most one of them is not None."""
    given = [name for name in ("structured_outputs", "grammar") if getattr(body, name) is not None]
    if body.response_format.type != "text":
        given.append("response_format")
    if len(given) > 1:
        raise ApiError(400, f"{given[0]} and {given[1]} cannot both be set: leave one out", given[0], "invalid_value")
    if body.structured_outputs is not None:
        return _read_structured_outputs(body.structured_outputs)
    if body.grammar is not None:
        return None, _as_lark(body.grammar, "grammar")
    return _response_schema(body.response_format), None


def _response_schema(wanted: ResponseFormat) -> Schema | None:
    if wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise ApiError(400, "response_format needs a json_schema", "response_format.json_schema")
    schema = wanted.json_schema.definition
    if schema is None:
        return {"type": "object"}
    check_schema(schema, "response_format")
    return schema if wanted.json_schema.strict else best_effort(schema)


def _read_structured_outputs(wanted: StructuredOutputs) -> tuple[Schema | None, str | None]:
    for option in _UNSUPPORTED_OPTIONS:
        if getattr(wanted, option) not in (None, False):
            param = f"structured_outputs.{option}"
            raise ApiError(400, f"{param} is not supported: leave it out", param, "unsupported_value")
    kinds = [wanted.json_schema, wanted.json_object or None, wanted.regex, wanted.choice, wanted.grammar]
    if sum(kind is not None for kind in kinds) != 1:
        message = "structured_outputs takes exactly one of json, json_object, regex, choice and grammar"
        raise ApiError(400, message, "structured_outputs", "invalid_value")

    if wanted.json_schema is not None:
        return _read_schema(wanted.json_schema, "structured_outputs.json"), None
    if wanted.regex is not None:
        return None, _regex_grammar(wanted.regex, "structured_outputs.regex")
    if wanted.choice is not None:
        return None, _choice_grammar(wanted.choice, "structured_outputs.choice")
    if wanted.grammar is not None:
        return None, _as_lark(wanted.grammar, "structured_outputs.grammar")
    return {"type": "object"}, None


def _read_schema(given: Schema | str, param: str) -> Schema:
    schema = given
    if isinstance(given, str):
        check_containers(given)
        try:
            schema = parse_json(given)
        except ApiError:
            raise ApiError(400, f"{param} is a string that is not valid JSON", param, "invalid_value") from None
    if not isinstance(schema, dict):
        raise ApiError(400, f"{param} must be a JSON schema that is an object", param, "invalid_value")
    check_schema(schema, param)
    return schema


def _regex_grammar(regex: str, param: str) -> str:
    from llguidance import regex_to_lark

    final_backslashes = len(regex) - len(regex.rstrip("\\"))
    if final_backslashes % 2:  # llguidance would drop it silently.
        raise ApiError(400, f"{param} ends with a backslash that escapes nothing", param, "invalid_value")
    return f"start: /{regex_to_lark(regex, '')}/"


def _choice_grammar(choices: list[str], param: str) -> str:
    if sum(map(len, choices)) > MAX_CHOICE_CHARACTERS:
        raise ApiError(400, f"{param} has over {MAX_CHOICE_CHARACTERS:,} characters", param, "invalid_value")
    return "start: CHOICE\nCHOICE: " + " | ".join(map(quote, choices))


def _as_lark(grammar: str, param: str) -> str:
    """Return a Lark grammar as it is, and translate one in GBNF, which is the EBNF of vLLM and llama.cpp."""
    lark = _translate_gbnf(grammar, param) if _GBNF_ROOT.search(grammar) else grammar
    _check_inline_schemas(lark, param)
    return lark


def _translate_gbnf(grammar: str, param: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if grammar.count("::=") > MAX_GBNF_RULES:
        message = f"{param} in GBNF may have {MAX_GBNF_RULES} rules: use Lark"
        raise ApiError(400, message, param, "invalid_value")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The library raises nothing narrower.
        raise ApiError(400, f"{param} is not valid GBNF: {error!s:.300}", param, "invalid_value") from None


def _check_inline_schemas(grammar: str, param: str) -> None:
    """Hold what follows each `%json` to the limits of a schema. Past them, llguidance can take minutes to compile."""
    starts = [match.end() for match in re.finditer(r"%json\s*", grammar)]
    if len(starts) > MAX_INLINE_SCHEMAS:
        raise ApiError(400, f"{param} has over {MAX_INLINE_SCHEMAS} %json schemas", param, "invalid_value")
    for start in starts:
        try:
            schema, _ = json.JSONDecoder().raw_decode(grammar, start)
        except (ValueError, RecursionError):
            raise ApiError(400, f"{param} has a %json with no valid JSON after it", param, "invalid_value") from None
        if isinstance(schema, dict):
            check_complexity(schema)
