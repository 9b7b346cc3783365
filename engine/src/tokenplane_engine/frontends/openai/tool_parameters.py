"""Reads what a function's JSON schema says about each of its parameters, through references and unions."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tokenplane_engine.decoding.schemas import Schema, as_list, as_mapping, resolve

_UNIONS = ("allOf", "anyOf", "oneOf")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_TEXT_KEYWORDS = {"type", "minLength", "maxLength"}
_PYTHON_TYPE_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_IMPLIED_TYPES = {
    "pattern": "string",
    "format": "string",
    "minLength": "string",
    "maxLength": "string",
    "properties": "object",
    "items": "array",
}
_VALUE_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
ALL_TYPES = frozenset({*_VALUE_TYPES.values(), "object"})


class Parameter(NamedTuple):
    """Describes the values that one parameter may have."""

    types: frozenset[str]
    """The JSON types that its value may have."""
    enum_strings: frozenset[str]
    """The strings that its enumerations list."""
    text_forms: list[Schema] | None
    """Its alternatives, if a grammar can enforce all of them on text without quotes."""


class Parameters:
    """Answers questions about one function's parameters, from its JSON schema."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._described: dict[str | None, Parameter] = {}

    @functools.cached_property
    def properties(self) -> dict[str, Any]:
        """The schema of each declared parameter."""
        found: dict[str, list[Any]] = {}
        for part in self._parts(self.schema):
            for key, schema in as_mapping(part.get("properties")).items():
                found.setdefault(key, []).append(schema)
        return {key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for key, schemas in found.items()}

    @property
    def required(self) -> set[str]:
        """The names of the parameters that every call must have."""
        lists = [as_list(part.get("required")) for part in self._parts(self.schema, ["allOf"])]
        return {key for keys in lists for key in keys if isinstance(key, str)}

    def describe(self, key: str) -> Parameter:
        """Describe the parameter `key`. All the undeclared ones share one description."""
        declared = key if key in self.properties else None
        if declared not in self._described:
            parts = list(self._parts(self._undeclared() if declared is None else self.properties[declared]))
            types = frozenset(name for part in parts for name in _types(part))
            if not types - {"null"}:  # The schema does not say, so any type will do.
                types = ALL_TYPES
            strings = frozenset(value for part in parts for value in listed_values(part) if isinstance(value, str))
            self._described[declared] = Parameter(types, strings, _text_forms(parts))
        return self._described[declared]

    def _undeclared(self) -> Schema:
        patterned = as_mapping(self.schema.get("patternProperties")).values()
        return {"anyOf": [*patterned, self.schema.get("additionalProperties")]}

    def _parts(self, schema: Any, unions: Sequence[str] = _UNIONS) -> Iterator[Schema]:
        """Yield `schema`, and each schema that it reaches through references and `unions`, once each."""
        pending = [schema]
        seen = set()
        while pending:
            part = pending.pop()
            if isinstance(part, Mapping) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending += [other for union in unions for other in reversed(as_list(part.get(union)))]
                pending.append(resolve(self.schema, part.get("$ref")))


def listed_values(part: Schema) -> list[Any]:
    """Return the values that a schema lists under `const` or `enum`."""
    return [part["const"]] if "const" in part else as_list(part.get("enum"))


def named_types(part: Schema) -> list[Any]:
    """Return a schema's `type`, as a list."""
    named = part.get("type", [])
    return named if isinstance(named, list) else [named]


def _types(part: Schema) -> set[str]:
    """Return the JSON types that a schema names, or else those of its listed values, or those its keywords imply."""
    names = {str(name).lower() for name in named_types(part)}
    types = {_PYTHON_TYPE_NAMES.get(name, name) for name in names} & ALL_TYPES
    types = types or {_VALUE_TYPES.get(type(value), "object") for value in listed_values(part)}
    types = types or {_IMPLIED_TYPES[keyword] for keyword in _IMPLIED_TYPES if keyword in part}
    return types | {"null"} if part.get("nullable") is True else types


def _text_forms(parts: list[Schema]) -> list[Schema] | None:
    """Return the alternatives among `parts`, or None unless each can be enforced on text without quotes."""
    forms = []
    for part in parts:
        keywords = part.keys() - ANNOTATIONS
        if keywords in ({"$ref"}, {"anyOf"}) or (keywords == {"allOf"} and len(as_list(part["allOf"])) == 1):
            continue
        if not _is_text_form(part, keywords):
            return None
        forms.append(part)
    return forms or None


def _is_text_form(part: Schema, keywords: set[str]) -> bool:
    """Return whether a schema allows only listed strings, or strings of some length, or null."""
    if not all(name in ("string", "null") for name in named_types(part)):
        return False
    values = listed_values(part)
    if values:
        is_only_a_list = keywords <= {"type", "enum", "const"}
        return is_only_a_list and all(value is None or isinstance(value, str) for value in values)
    lengths = [part[keyword] for keyword in ("minLength", "maxLength") if keyword in part]
    are_counts = all(type(length) is int and length >= 0 for length in lengths)
    return bool(named_types(part)) and keywords <= _TEXT_KEYWORDS and are_counts and lengths == sorted(lengths)
