"""Reads one tool call. Models mix up the formats that they have seen, so each form is read after any marker."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress

from tokenplane_engine.api.parameters import Parameters
from tokenplane_engine.api.reading.cursor import Cursor, Feeder, Reading, Unreadable, Write
from tokenplane_engine.api.reading.literals import LONGEST_NAME, QUOTES, Literals, escape, is_name_character
from tokenplane_engine.api.reading.xml_arguments import (
    FUNCTION_CLOSER,
    FUNCTION_TAGS,
    PARAMETER_TAGS,
    XmlArguments,
    read_tag,
)
from tokenplane_engine.api.tool_formats import PYTHON_TAG
from tokenplane_engine.api.tools import Tools

_NAME_KEYS = ("name", "function", "tool", "tool_name", "function_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_RARE_ARGUMENT_KEYS = ("args", "params", "input")
"""A parameter may have such a name too."""
_WRAPPER_KEYS = ("function", "function_call", "tool_call", "tool_calls")
_IGNORED_KEYS = ("id", "type", "index")
_ALL_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, *_RARE_ARGUMENT_KEYS, *_WRAPPER_KEYS, *_IGNORED_KEYS)
FENCE = "```"
_WRAPPERS = {FENCE: FENCE} | {f"<{tag}>": f"</{tag}>" for tag in ("tool_call", "tools", "function_call", "response")}
"""What models put around a call in place of their own markers."""
_NO_PARAMETERS = Parameters({})


class PendingCall:
    """A call as it is read. It is announced once it has a name and its arguments have begun."""

    def __init__(self, announce: Write, send_arguments: Write) -> None:
        self._announce = announce
        self._send_arguments = send_arguments
        self.name = ""
        self.arguments: list[str] = []
        self._last_brace = ""  # It is held back, since a model may close its arguments too early.
        self.is_announced = False
        self.is_marked = False
        """Whether a marker shows that it is meant as a call."""
        self.closers: set[str] = set()
        """Those of the wrappers around it."""

    def write(self, text: str) -> None:
        text = self._last_brace + text
        self._last_brace = "}" if text.endswith("}") else ""
        self._send(text.removesuffix("}"))

    def reopen(self) -> None:
        """Take back the brace that closed the arguments, so that another may follow."""
        self._last_brace = ""
        if "".join(self.arguments[:3]) != "{":
            self._send(", ")

    def close(self, rest: str = "") -> None:
        self._send(self._last_brace + rest)

    def _send(self, text: str) -> None:
        self.arguments.append(text)
        if self.is_announced:
            self._send_arguments(text)
        elif self.name:
            self.is_announced = True
            self._announce(self.name)
            self._send_arguments("".join(self.arguments))


class CallReader:
    def __init__(self, cursor: Cursor, tools: Tools) -> None:
        self._cursor = cursor
        self._tools = tools
        self._format = tools.format
        self._literals = Literals(cursor, tools.format.closer)
        self._closers: set[str] = set()
        self.is_in_section = False
        """Whether the last call's marker has not been closed, so that it holds for the next call too."""
        self.markers = (tools.format.opener,) if tools.is_enforced else (tools.format.opener, *FUNCTION_TAGS)

    def read(self, call: PendingCall) -> Reading[None]:
        """Read a call with the markers before it, or raise `Unreadable`."""
        is_listed = yield from self._skip_lead(call)
        if (yield from self._cursor.at(*FUNCTION_TAGS)):
            yield from self._read_tagged(call)
        elif (yield from self._cursor.at("{")):
            yield from self._read_object(call)
        else:
            yield from self._read_named(call, is_listed=is_listed)
        call.close()

    def read_broken(self, call: PendingCall) -> Reading[None]:
        """Pass on the rest of a call whose arguments went wrong after they had begun to stream."""
        cursor, start = self._cursor, self._cursor.position
        while (yield from cursor.peek()) and not (yield from cursor.at(self._format.opener, self._format.closer)):
            cursor.position += 1
        rest = cursor.since(start)
        # The rest must not complete the arguments, which would give them a value that the model did not mean.
        sent = "".join(call.arguments)
        if not ((cursor.is_cut and cursor.ran_out) or _is_json(sent + rest) or _is_json(sent + "}" + rest)):
            call.close(rest)

    def expect_closer(self, call: PendingCall) -> Reading[None]:
        """Raise `Unreadable` unless a closing tag follows the call."""
        yield from self._cursor.take_while(lambda character: character.isspace() or character in "}]", LONGEST_NAME)
        if not (yield from self._cursor.at(self._format.closer, *(call.closers - {FENCE}))):
            raise Unreadable

    def skip_stray_closer(self) -> Reading[str]:
        return (yield from self._cursor.skip(self._format.closer, FUNCTION_CLOSER))

    def skip_tail(self, call: PendingCall) -> Reading[None]:
        """Skip the brackets, separators and closers that follow a call."""
        cursor = self._cursor
        self.is_in_section = call.is_marked
        self._closers |= call.closers
        while True:
            start = cursor.position
            yield from cursor.skip_gap()
            closer = yield from cursor.skip(self._format.closer, FUNCTION_CLOSER, *self._closers)
            if closer:
                self.is_in_section &= closer != self._format.closer
                self._closers.discard(closer)
            elif not (yield from cursor.skip(*"}],;")):
                cursor.position = start
                return

    def _skip_lead(self, call: PendingCall) -> Reading[bool]:
        """Skip markers, code fences and the start of a list. Return whether there is a list."""
        cursor, is_listed = self._cursor, False
        while True:
            if (yield from cursor.skip(self._format.opener, PYTHON_TAG)):
                call.is_marked = True
            elif wrapper := (yield from cursor.skip(*_WRAPPERS)):
                call.closers.add(_WRAPPERS[wrapper])
                if wrapper == FENCE:
                    yield from cursor.skip("json", "xml", "tool_call", "tool_code")
            elif not is_listed and (yield from cursor.skip("[")):
                is_listed = True
            else:
                return is_listed
            yield from cursor.skip_gap()

    def _set_name(self, call: PendingCall, name: str) -> None:
        """A marked call of an unknown function is passed on, so that the client can tell the model its mistake."""
        if name not in self._tools.functions:
            name = name.strip().removeprefix("functions.").removesuffix(".call")
        is_plausible = call.is_marked and any(character.isalnum() for character in name)
        if not (name in self._tools.functions or is_plausible):
            raise Unreadable
        call.name = name

    def _read_tagged(self, call: PendingCall) -> Reading[None]:
        """Read `<function=NAME>`, and then tags or JSON."""
        cursor = self._cursor
        self._set_name(call, (yield from read_tag(cursor, FUNCTION_TAGS)) or "")
        call.is_marked = True
        yield from cursor.skip_gap()
        if (yield from cursor.at("{")):
            yield from self._literals.copy_object(call.write)
        elif (yield from cursor.at(*PARAMETER_TAGS, FUNCTION_CLOSER, self._format.closer)):
            reader = XmlArguments(cursor, self._format, self._parameters(call), is_enforced=self._tools.is_enforced)
            yield from reader.copy(call.write)
        else:
            raise Unreadable

    def _read_named(self, call: PendingCall, *, is_listed: bool) -> Reading[None]:
        """Read `NAME[ARGS]{...}`, `NAME{...}` or `NAME(key=value)`."""
        cursor = self._cursor
        if not call.is_marked:
            ending = "(" if is_listed or self.is_in_section else "[ARGS]"
            if not (yield from cursor.at(*(name + ending for name in self._tools.functions))):
                raise Unreadable
        name = yield from cursor.take_while(is_name_character, LONGEST_NAME)
        self._set_name(call, name)
        call.is_marked = True
        if (yield from cursor.at("(")):
            yield from self._literals.copy_object(call.write)
            return
        gap = yield from cursor.skip_gap()
        if (gap or name.endswith(":")) and call.name not in self._tools.functions:
            raise Unreadable  # It is a word, and no name.
        if (yield from cursor.skip("[CALL_ID]")):
            yield from cursor.take_while(is_name_character, LONGEST_NAME)
        has_marker = yield from cursor.skip("[ARGS]")
        yield from cursor.skip_gap()
        if has_marker and ((yield from cursor.at(self._format.opener)) or (yield from cursor.at_end())):
            call.write("{}")
        elif has_marker or (yield from cursor.at("{")):
            yield from self._copy_arguments(call.write)
        else:
            raise Unreadable

    def _read_object(self, call: PendingCall) -> Reading[None]:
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

    def _read_member(self, call: PendingCall, others: dict[str, str]) -> Reading[None]:
        cursor = self._cursor
        if not call.is_marked and not (yield from cursor.at(*_quoted(_ALL_KEYS))):
            raise Unreadable  # This is an answer in JSON, which should not be held back.
        key = yield from self._literals.read_key()
        is_first = not (call.name or call.arguments)
        if key in _NAME_KEYS and not call.name and (yield from cursor.at(*QUOTES)):
            yield from self._read_name(call)
        elif self._holds_arguments(call, key):
            yield from self._copy_arguments(call.write)
        elif is_first and key in self._tools.functions and (yield from cursor.at("{")):
            call.name = key
            yield from self._copy_arguments(call.write)
        elif is_first and key in _WRAPPER_KEYS:
            yield from cursor.skip("[")
            yield from cursor.skip_spaces()
            yield from cursor.expect("{")
        else:
            written: list[str] = []
            yield from self._literals.copy_value(written.append)
            others[key] = "".join(written)

    def _read_name(self, call: PendingCall) -> Reading[None]:
        if not call.is_marked and not (yield from self._cursor.at(*_quoted(self._tools.functions))):
            raise Unreadable
        characters: list[str] = []
        yield from self._literals.read_string(characters.append)
        self._set_name(call, escape("".join(characters)))
        if call.arguments:
            call.write("")

    def _holds_arguments(self, call: PendingCall, key: str) -> bool:
        is_rare = key in _RARE_ARGUMENT_KEYS and key not in self._parameters(call).properties
        return not call.arguments and (key in _ARGUMENT_KEYS or is_rare)

    def _read_early_end(self, call: PendingCall, others: dict[str, str]) -> Reading[None]:
        """The object ends with no key for the arguments, so they follow it or stand beside the name."""
        cursor, declared = self._cursor, self._parameters(call).properties
        if not (call.is_marked and call.name):  # Only a marker tells this from an answer in JSON.
            raise Unreadable
        end = cursor.position
        if (yield from cursor.skip("}")):
            yield from cursor.skip_gap()
            yield from cursor.skip(",")
            yield from cursor.skip_gap()
            if (yield from cursor.at(*_quoted(_ARGUMENT_KEYS))):
                return
            if (yield from cursor.at(*("{" + key for key in _quoted(declared.keys() - {"name"})))):
                yield from self._literals.copy_object(call.write)
                return
        cursor.position = end
        keys = [key for key in others if key in declared or key not in _IGNORED_KEYS]
        call.write("{" + ", ".join(f'"{escape(key)}": {others[key]}' for key in keys) + "}")

    def _read_late_members(self, call: PendingCall) -> Reading[None]:
        """Read what follows the name and the arguments: an id, say, or an argument that was left outside."""
        cursor = self._cursor
        while (key := (yield from self._late_key())) is not None:
            if key in self._parameters(call).properties and key not in _ALL_KEYS:
                call.reopen()
                call.write(f'"{escape(key)}": ')
                yield from self._literals.copy_value(call.write)
                call.write("}")
            else:
                with suppress(Unreadable):
                    yield from self._literals.copy_value(lambda text: None)
        if cursor.is_cut and cursor.ran_out:
            yield from cursor.take_while(bool)

    def _late_key(self) -> Reading[str | None]:
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.take_while(lambda character: character.isspace() or character == "}", LONGEST_NAME)
        if (yield from cursor.skip(",")):
            yield from cursor.skip_gap()
            if (yield from cursor.at(*QUOTES)):
                with suppress(Unreadable):
                    return (yield from self._literals.read_key())
        cursor.position = start
        return None

    def _copy_arguments(self, write: Write) -> Reading[None]:
        """Copy an object, which may be null or stand inside a string."""
        cursor = self._cursor
        if (yield from cursor.at("{{")):  # Nemotron Nano 2's prompt shows doubled braces.
            cursor.position += 1
        if (yield from cursor.at("{")):
            yield from self._literals.copy_object(write)
        elif (yield from cursor.skip("null", "None", '""', "''", "[]")):
            write("{}")
        elif (yield from cursor.at('"{"')):  # The quotes inside the string are not escaped.
            cursor.position += 1
            yield from self._literals.copy_object(write)
            yield from cursor.skip('"')
        elif (yield from cursor.at(*QUOTES)):
            inner = Feeder(_object_copier(write))
            yield from self._literals.read_string(inner.push)
            inner.push("", final=True)
        else:
            raise Unreadable

    def _parameters(self, call: PendingCall) -> Parameters:
        return self._tools.functions.get(call.name, _NO_PARAMETERS)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _quoted(names: Iterable[str]) -> list[str]:
    return [f"{quote}{name}{quote}" for name in names for quote in QUOTES]


def _object_copier(write: Write) -> Callable[[Cursor], Reading[None]]:
    def copy(cursor: Cursor) -> Reading[None]:
        yield from cursor.skip_spaces()
        if not (yield from cursor.at("{")):
            raise Unreadable
        yield from Literals(cursor).copy_object(write)

    return copy
