"""Prepares JSON schemas for llguidance: it limits their complexity, and relaxes those that are not strict."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from tokenplane import InvalidInputError

Schema = Mapping[str, Any]

MAX_PROPERTIES = 1000
"""The limit for one object. The time to compile grows with the square of their number."""
MAX_PATTERN_PROPERTIES = 32
"""The limit for one object. Each pair of patterns is tested for overlap."""
MAX_ALTERNATIVES = 200
"""The limit on objects or arrays that are possible at once. A mask's time can grow with the cube of their number."""
MAX_REFERENCE_DEPTH = 2000

_SCALAR_TYPES = ("string", "integer", "number", "boolean", "null")
_HARD_PATTERN = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
"""Look-around, back-references and word boundaries, which llguidance's regular expressions lack."""
_LARK_PIECE = re.compile(
    r"""
      (?P<json> %json \s* )
    | (?: \# | // ) .*                 # A comment.
    | " (?: \\. | [^"\\] )* "?         # A string.
    | / (?: \\. | [^/\\] )* /?         # A regular expression.
    | < [^<>\s]+ >                     # A special token.
    """,
    re.VERBOSE,
)
"""Finds `%json` in a Lark grammar, and the pieces within which it would be only text."""


def check_complexity(schema: Schema) -> None:
    """Refuse a schema that would cause work which llguidance's own limits do not count."""
    # A path through the schema follows each reference at most once, so the sum of their depths bounds its length.
    depths: dict[str, int] = {}
    alternatives = 0
    pending: list[tuple[Any, int]] = [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, list | tuple):
            pending += ((item, depth) for item in value)
        elif isinstance(value, Mapping):
            pending += ((item, depth + 1) for item in value.values())
            target = value.get("$ref")
            if isinstance(target, str):
                depths[target] = max(depth, depths.get(target, 0))
            for keyword, limit in (("properties", MAX_PROPERTIES), ("patternProperties", MAX_PATTERN_PROPERTIES)):
                if len(as_mapping(value.get(keyword))) > limit:
                    raise InvalidInputError(f"the JSON schema has an object of over {limit:,} {keyword}")
            alternatives += sum(len(union[1:]) for union in _unions(value))
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise InvalidInputError(
            f"the JSON schema has too many references: their depths add up to over {MAX_REFERENCE_DEPTH:,}"
        )
    if max(alternatives, _largest_intersection(schema)) > MAX_ALTERNATIVES:
        raise InvalidInputError(
            f"the JSON schema's unions have over {MAX_ALTERNATIVES} alternatives that are objects or arrays"
        )


def check_inline_schemas(grammar: str) -> None:
    """Hold the schema after each `%json` of a Lark grammar to the same limits."""
    position = 0
    while piece := _LARK_PIECE.search(grammar, position):
        position = piece.end()
        if piece["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(grammar, position)
            except (ValueError, RecursionError):
                return  # llguidance refuses the grammar, and says where.
            check_complexity(as_mapping(schema))


def best_effort(schema: Schema) -> dict[str, Any]:
    """Return a schema in which the keywords that cannot be enforced are passed over, and not refused."""
    options = {"lenient": True, "coerce_one_of": True, **as_mapping(schema.get("x-guidance"))}
    return {**_without_hard_patterns(schema), "x-guidance": options}


def resolve(root: Schema, reference: Any) -> Any:
    """Return the part of `root` that a `$ref` points to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = as_mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def as_mapping(value: Any) -> Schema:
    """Return `value` if it is a mapping, and an empty one if not."""
    return value if isinstance(value, Mapping) else {}


def as_list(value: Any) -> list[Any]:
    """Return `value` as a list if it is a list or a tuple, and an empty list if not."""
    return list(value) if isinstance(value, list | tuple) else []


def _unions(schema: Schema) -> list[list[Schema]]:
    """Return the members of `anyOf`, and those of `oneOf`, that may be objects or arrays."""
    return [list(filter(_may_nest, as_list(schema.get(keyword)))) for keyword in ("anyOf", "oneOf")]


def _may_nest(schema: Any) -> bool:
    """Return whether a value of this schema may be an object or an array."""
    if not isinstance(schema, Mapping):
        return False
    return schema.get("type") not in _SCALAR_TYPES and "const" not in schema and "enum" not in schema


def _largest_intersection(root: Schema) -> int:
    """Estimate the most alternatives that arise where one value must match several unions, which multiply."""
    widths: dict[int, int] = {}  # The number of alternatives of each schema, by its `id`.
    largest = 0
    # Each schema is visited twice: first to queue the schemas inside it, and again once their widths are known.
    pending = [(root, False)]
    while pending:
        schema, is_second_visit = pending.pop()
        if not is_second_visit and id(schema) in widths:
            continue
        inner = _inner_schemas(schema)
        unions = _unions(schema)
        intersected = list(filter(_may_nest, [*as_list(schema.get("allOf")), resolve(root, schema.get("$ref"))]))
        if not is_second_visit:
            widths[id(schema)] = 1  # For a reference back to it.
            pending.append((schema, True))
            pending += ((other, False) for others in (inner, intersected, *unions) for other in others)
            continue
        factors = [max((widths[id(other)] for other in inner), default=1)]
        factors += [widths[id(other)] for other in intersected]
        factors += [sum(widths[id(member)] for member in union) for union in unions if union]
        widths[id(schema)] = min(math.prod(factors), MAX_ALTERNATIVES + 1)
        if sum(factor > 1 for factor in factors) > 1:
            largest = max(largest, widths[id(schema)])
    return largest


def _inner_schemas(schema: Schema) -> list[Schema]:
    """Return the schemas of an object's members and an array's items, where those may be objects or arrays."""
    inner: list[Any] = [schema.get("items"), schema.get("additionalProperties"), *as_list(schema.get("prefixItems"))]
    for keyword in ("properties", "patternProperties"):
        inner += as_mapping(schema.get(keyword)).values()
    return list(filter(_may_nest, inner))


def _without_hard_patterns(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_hard_patterns(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {key: item if key in ("const", "enum") else _without_hard_patterns(item) for key, item in value.items()}
    if isinstance(kept.get("pattern"), str) and _HARD_PATTERN.search(kept["pattern"]):
        del kept["pattern"]
    return kept
