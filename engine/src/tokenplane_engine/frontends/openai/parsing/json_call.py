"""Reads a call that is one object, `{"name": NAME, "arguments": {...}}`, or a near miss of that."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, ParseError, Parsing, PushParser, Write
from tokenplane_engine.frontends.openai.parsing.literals import LONGEST_NAME, QUOTES, LiteralReader, escape
from tokenplane_engine.frontends.openai.parsing.pending_call import PendingCall
from tokenplane_engine.frontends.openai.tools import Tools

_NAME_KEYS = ("name", "function", "tool", "tool_name", "function_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_RARE_ARGUMENT_KEYS = ("args", "kwargs", "params", "input")
"""A parameter may have such a name too."""
_WRAPPER_KEYS = ("function", "function_call", "tool_call", "tool_calls")
_IGNORED_KEYS = ("id", "type", "index")
_ALL_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, *_RARE_ARGUMENT_KEYS, *_WRAPPER_KEYS, *_IGNORED_KEYS)
_EMPTY_VALUES = ("{}", "[]", "null", "None", '""', "''")
_SCHEMA_STARTS = ('{"type": "object"', '{"type":"object"', '{"properties"')
OBJECT_STARTS = ("{", '"name"')
"""After a marker, a call may lack its first brace."""


class JsonCallReader:
    """Reads calls that are written as JSON objects."""

    def __init__(self, cursor: Cursor, tools: Tools) -> None:
        self._cursor = cursor
        self._tools = tools
        self._format = tools.format
        self._literals = LiteralReader(cursor, tools.format.closer)

    def read(self, call: PendingCall) -> Parsing[None]:
        """Read an object that holds a name and arguments, in either order."""
        cursor = self._cursor
        others: dict[str, str] = {}
        yield from cursor.skip("{{", "{")
        while not call.is_announced:
            yield from cursor.take_while(lambda character: character.isspace() or character == ",")
            if (yield from cursor.at("}", self._format.closer)):
                yield from self._read_early_end(call, others)
            else:
                yield from self._read_member(call, others)
        yield from self._read_late_members(call)

    def _read_member(self, call: PendingCall, others: dict[str, str]) -> Parsing[None]:
        """Read one key and its value. A member that is neither the name nor the arguments goes into `others`."""
        cursor = self._cursor
        if not call.is_marked and not (yield from cursor.at(*_quoted(_ALL_KEYS))):
            raise ParseError  # This is an answer in JSON, which should not be held back.
        key = yield from self._literals.read_key()
        is_first = not (call.name or call.arguments)
        if key in _NAME_KEYS and not call.name and (yield from cursor.at(*QUOTES)):
            yield from self._read_name(call)
        elif self._holds_arguments(call, key):
            if not (yield from self._skip_placeholder(call)):
                yield from self.copy_arguments(call.write)
        elif is_first and key in self._tools.functions and (yield from cursor.at("{")):
            call.name = key
            yield from self.copy_arguments(call.write)
        elif is_first and key in _WRAPPER_KEYS:
            yield from cursor.skip("[")
            yield from cursor.skip_spaces()
            yield from cursor.expect("{")
        else:
            others[key] = yield from self._read_value()

    def _read_value(self) -> Parsing[str]:
        written: list[str] = []
        yield from self._literals.copy_value(written.append)
        return "".join(written)

    def _read_name(self, call: PendingCall) -> Parsing[None]:
        if not call.is_marked and not (yield from self._cursor.at(*_quoted(self._tools.functions))):
            raise ParseError
        characters: list[str] = []
        yield from self._literals.read_string(characters.append)
        call.set_name(escape("".join(characters)))
        if call.arguments:
            call.write("")

    def _holds_arguments(self, call: PendingCall, key: str) -> bool:
        is_rare = key in _RARE_ARGUMENT_KEYS and key not in call.parameters.properties
        return not call.arguments and (key in _ARGUMENT_KEYS or is_rare)

    def _skip_placeholder(self, call: PendingCall) -> Parsing[bool]:
        """Skip an empty value, or a copy of the function's schema, if the real arguments follow it."""
        cursor = self._cursor
        start = cursor.position
        takes_a_schema = bool(call.parameters.properties.keys() & {"type", "properties"})
        placeholders = _EMPTY_VALUES if takes_a_schema else (*_EMPTY_VALUES, *_SCHEMA_STARTS)
        if (yield from cursor.at(*placeholders)):
            with suppress(ParseError):
                yield from self._read_value()
                end = cursor.position
                key = yield from self._next_key()
                if key is not None and self._holds_arguments(call, key):
                    cursor.position = end
                    return True
        cursor.position = start
        return False

    def _read_early_end(self, call: PendingCall, others: dict[str, str]) -> Parsing[None]:
        """Finish an object that has no key for the arguments. They follow it, or stand beside the name."""
        cursor = self._cursor
        declared = call.parameters.properties
        if not (call.is_marked and call.name):  # Only a marker tells this from an answer in JSON.
            raise ParseError
        end = cursor.position
        if (yield from cursor.skip("}")):
            yield from cursor.skip_gap()
            yield from cursor.skip(",")
            yield from cursor.skip_gap()
            if (yield from cursor.at(*_quoted(_ARGUMENT_KEYS))):
                return
            argument_starts = ["{" + key for key in _quoted(declared.keys() - {"name"})]
            if (yield from cursor.at(*argument_starts)):
                yield from self._literals.copy_object(call.write)
                return
        cursor.position = end
        keys = [key for key in others if key in declared or key not in _IGNORED_KEYS]
        call.write("{" + ", ".join(f'"{escape(key)}": {others[key]}' for key in keys) + "}")

    def _read_late_members(self, call: PendingCall) -> Parsing[None]:
        """Read what follows the name and the arguments: an id, say, or an argument that was left outside."""
        cursor = self._cursor
        key = yield from self._late_key()
        arguments = {} if key is None else _parse("".join(call.arguments) + "}")
        while key is not None:
            is_repeated = key in _ALL_KEYS and key in arguments
            if not is_repeated and (yield from self._is_late_argument(call, key)):
                call.reopen()
                call.write(f'"{escape(key)}": ')
                yield from self._literals.copy_value(call.write)
                call.write("}")
            elif key == "arguments":
                second = _parse((yield from self._read_value()))
                if second not in (arguments, {}, None):
                    raise ParseError  # There are two sets of arguments, and the first has been sent.
            else:
                with suppress(ParseError):
                    yield from self._read_value()
            key = yield from self._late_key()
        if cursor.is_cut and cursor.ran_out:
            yield from cursor.take_while(bool)

    def _late_key(self) -> Parsing[str | None]:
        """Read this call's next key. A name with arguments of its own is not one: it starts another call."""
        cursor = self._cursor
        start = cursor.position
        key = yield from self._next_key()
        end = cursor.position
        names_a_function = key == "name" and (yield from cursor.skip(*_quoted(self._tools.functions)))
        if names_a_function and (yield from self._next_key()) in _ARGUMENT_KEYS:
            cursor.position = start
            return None
        cursor.position = end
        return key

    def _is_late_argument(self, call: PendingCall, key: str) -> Parsing[bool]:
        """Return whether `key` is an argument. A parameter may share its name with a key of the call, such as "id"."""
        if key not in call.parameters.properties:
            return False
        if key in ("id", "index"):
            return key in call.parameters.required
        return key not in _ALL_KEYS or not (yield from self._cursor.at(*_quoted([call.name, "function"])))

    def _next_key(self) -> Parsing[str | None]:
        """Read a comma and the quoted key after it. If there is none, read nothing and return None."""
        cursor = self._cursor
        start = cursor.position
        yield from cursor.take_while(lambda character: character.isspace() or character == "}", LONGEST_NAME)
        if (yield from cursor.skip(",")):
            yield from cursor.skip_gap()
            if (yield from cursor.at(*QUOTES)):
                with suppress(ParseError):
                    return (yield from self._literals.read_key())
        cursor.position = start
        return None

    def copy_arguments(self, write: Write) -> Parsing[None]:
        """Copy an object, which may be null or stand inside a string."""
        cursor = self._cursor
        if (yield from cursor.at("{{")):  # Nemotron Nano 2's prompt shows doubled braces.
            cursor.position += 1
        if (yield from cursor.at("{")):
            yield from self._literals.copy_object(write)
        elif (yield from cursor.skip(*_EMPTY_VALUES)):
            write("{}")
        elif (yield from cursor.at('"{"')):  # The quotes inside the string are not escaped.
            cursor.position += 1
            yield from self._literals.copy_object(write)
            yield from cursor.skip('"')
        elif (yield from cursor.at(*QUOTES)):
            inner = PushParser(_object_copier(write))
            yield from self._literals.read_string(inner.push)
            inner.push("", final=True)
        else:
            raise ParseError


def _parse(text: str) -> Any:
    """Parse JSON, leaving integers as text, since Python refuses very long ones."""
    return json.loads(text, parse_int=str)


def _quoted(names: Iterable[str]) -> list[str]:
    return [f"{quote}{name}{quote}" for name in names for quote in QUOTES]


def _object_copier(write: Write) -> Callable[[Cursor], Parsing[None]]:
    def copy(cursor: Cursor) -> Parsing[None]:
        yield from cursor.skip_spaces()
        if not (yield from cursor.at("{")):
            raise ParseError
        yield from LiteralReader(cursor).copy_object(write)

    return copy
