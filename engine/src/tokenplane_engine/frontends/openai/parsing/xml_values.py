"""Turns the text between a parameter's tags into JSON.

A string has no quotes there, so only the schema can tell the text "7" from the number.
"""

import json
import math
from contextlib import suppress

from tokenplane_engine.frontends.openai.parsing.cursor import PushParser, Write
from tokenplane_engine.frontends.openai.parsing.literals import LiteralReader, as_json, escape
from tokenplane_engine.frontends.openai.tool_parameters import Parameter

_LONG_VALUE = 32
"""A value of this many characters is no constant, so its first character shows its type and it can stream."""
_TYPES_BY_START = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}


class ValueWriter:
    """Writes one value as soon as its type is certain."""

    def __init__(self, parameter: Parameter, write: Write, *, is_enforced: bool) -> None:
        """`is_enforced` says that a grammar made the text, so it is JSON unless the parameter has text forms."""
        self._parameter = parameter
        self._write = write
        self._held: list[str] = []
        self._is_string = False
        self._json: PushParser | None = None
        if is_enforced and parameter.text_forms is None:
            self._start_json()
        elif parameter.types == {"string"} and not parameter.enum_strings:
            self._start_string()

    def add(self, character: str) -> None:
        """Take the value's next character."""
        if self._json:
            self._json.push(character)
        elif self._is_string:
            self._write(escape(character))
        else:
            self._held.append(character)
            if len(self._held) == _LONG_VALUE:
                self._start_long_value()

    def close(self) -> None:
        """End the value, and write whatever was held back."""
        if self._json:
            self._json.push("", final=True)
        elif self._is_string:
            self._write('"')
        else:
            self._write(_convert("".join(self._held), self._parameter))

    def _start_long_value(self) -> None:
        """Start to stream a long value, if its start leaves only one type possible."""
        start = "".join(self._held).strip()
        types = self._parameter.types
        may_be_container = _type_of(start) in types & {"array", "object"}
        may_be_number = bool(types & {"integer", "number"}) and not start.strip("0123456789+-.eE")
        if "string" not in types:
            if may_be_container:
                self._start_json()
        elif not (may_be_container or may_be_number):
            self._start_string()

    def _start_json(self) -> None:
        self._json = PushParser(lambda cursor: LiteralReader(cursor).copy_all(self._write))
        self._json.push("".join(self._held))

    def _start_string(self) -> None:
        self._is_string = True
        self._write('"' + escape("".join(self._held)))


def _convert(text: str, parameter: Parameter) -> str:
    """Return the JSON of a whole value. Text that fits no type of the parameter stays as it was written."""
    bare = text.strip()
    for word in (text, bare, bare.removeprefix('"').removesuffix('"')):
        if word in parameter.enum_strings:
            return f'"{escape(word)}"'
    value = _convert_if_exact(bare, parameter) if "string" in parameter.types else _convert_leniently(bare)
    return value or f'"{escape(text)}"'


def _convert_if_exact(text: str, parameter: Parameter) -> str | None:
    """Convert a value that may also be a string. Another type must be spelt as a chat template spells it."""
    value = as_json(text)
    if value is None or _type_of(value) == "string":
        return None
    kind = _type_of(value)
    if kind in ("array", "object"):
        try:
            json.loads(text, strict=False)
        except ValueError:
            return None
    return value if kind in parameter.types or (kind == "integer" and "number" in parameter.types) else None


def _convert_leniently(text: str) -> str | None:
    """Convert a value that cannot be a string, forgiving quotes around it and any case of letters."""
    value = as_json(text)
    if value and _type_of(value) == "string":
        text = json.loads(value).strip()  # The model put quotes around it.
        value = as_json(text)
    if value:
        return None if _type_of(value) == "string" else value
    if text.lower() in ("true", "false", "null", "none"):
        return text.lower().replace("none", "null")
    with suppress(ValueError):
        return str(int(text))
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return repr(float(text))
    return None


def _type_of(value: str) -> str:
    if value.lstrip("-").isdigit():
        return "integer"
    return _TYPES_BY_START.get(value[:1], "number")
