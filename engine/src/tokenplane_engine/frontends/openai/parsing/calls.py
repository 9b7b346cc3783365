"""Reads one tool call. Models mix up the formats that they have seen, so each form is read after any marker."""

from tokenplane_engine.frontends.openai.keyword_calls import GemmaCalls
from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, ParseError, Parsing, Write
from tokenplane_engine.frontends.openai.parsing.gemma_literals import GemmaLiteralReader
from tokenplane_engine.frontends.openai.parsing.json_call import OBJECT_STARTS, JsonCallReader
from tokenplane_engine.frontends.openai.parsing.key_value_arguments import copy_key_values
from tokenplane_engine.frontends.openai.parsing.literals import LONGEST_NAME, LiteralReader, is_json, is_name_character
from tokenplane_engine.frontends.openai.parsing.pending_call import PendingCall
from tokenplane_engine.frontends.openai.parsing.xml_arguments import XmlArgumentReader
from tokenplane_engine.frontends.openai.parsing.xml_tags import (
    FUNCTION_CLOSER,
    FUNCTION_TAGS,
    PARAMETER_TAGS,
    read_function_tag,
    skip_remark,
)
from tokenplane_engine.frontends.openai.tool_formats import DeepSeekCalls
from tokenplane_engine.frontends.openai.tools import Tools
from tokenplane_engine.frontends.openai.xml_calls import KeyValueCalls

FENCE = "```"
_WRAPPERS = {FENCE: FENCE} | {f"<{tag}>": f"</{tag}>" for tag in ("tool_call", "tools", "function_call", "response")}
"""What models put around a call in place of their own markers."""


class CallReader:
    """Reads the tool calls of one reply, and passes each to the reader for its form."""

    def __init__(self, cursor: Cursor, tools: Tools) -> None:
        self._cursor = cursor
        self._tools = tools
        self._format = tools.format
        self._literals = LiteralReader(cursor, tools.format.closer)
        self._json = JsonCallReader(cursor, tools)
        self._closers: set[str] = set()
        self.is_in_section = False
        """Whether the last call's marker has not been closed, so that it holds for the next call too."""
        self.markers = (tools.format.opener,) if tools.is_enforced else (tools.format.opener, *FUNCTION_TAGS)
        """The strings that mark the start of a call."""

    def begin(self, announce: Write, send_arguments: Write) -> Parsing[PendingCall]:
        """Return the call that may start here, with nothing read yet."""
        call = PendingCall(self._tools.functions, announce, send_arguments)
        call.is_marked = self.is_in_section and bool((yield from self._cursor.at(*OBJECT_STARTS)))
        return call

    def read(self, call: PendingCall) -> Parsing[None]:
        """Read a call with the markers before it, or raise `ParseError`."""
        is_listed = yield from self._skip_prefix(call)
        object_starts = OBJECT_STARTS if call.is_marked else ("{",)
        if (yield from self._cursor.at(*FUNCTION_TAGS)):
            yield from self._read_tagged(call)
        elif (yield from self._cursor.at(*object_starts)):
            yield from self._json.read(call)
        elif (yield from self._cursor.skip(DeepSeekCalls.call_opener)):
            yield from self._read_deepseek(call)
        elif call.is_marked and isinstance(self._format, GemmaCalls) and (yield from self._cursor.skip("call:")):
            yield from self._read_gemma(call)
        else:
            yield from self._read_named(call, is_listed=is_listed)
        call.close()

    def read_broken(self, call: PendingCall) -> Parsing[None]:
        """Pass on the rest of a call whose arguments went wrong after they had begun to stream."""
        cursor = self._cursor
        start = cursor.position
        while (yield from cursor.peek()) and not (yield from cursor.at(self._format.opener, self._format.closer)):
            cursor.position += 1
        rest = cursor.since(start)
        # The rest must not complete the arguments, which would give them a value that the model did not mean.
        sent = "".join(call.arguments)
        would_complete = is_json(sent + rest) or is_json(sent + "}" + rest)
        was_cut_short = cursor.is_cut and cursor.ran_out
        if not (was_cut_short or would_complete):
            call.close(rest)

    def expect_closer(self, call: PendingCall) -> Parsing[None]:
        """Raise `ParseError` unless a closing tag follows the call."""
        yield from self._cursor.take_while(lambda character: character.isspace() or character in "}]", LONGEST_NAME)
        if not (yield from self._cursor.at(self._format.closer, *(call.closers - {FENCE}))):
            raise ParseError

    def skip_stray_closer(self) -> Parsing[bool]:
        """Skip a closer, or an opener that stands in its place at the end of the reply."""
        cursor = self._cursor
        start = cursor.position
        if (yield from cursor.skip(self._format.closer, FUNCTION_CLOSER, DeepSeekCalls.call_closer)):
            return True
        if (yield from cursor.skip(self._format.opener)):
            yield from cursor.skip_gap()
            if (yield from cursor.at_end()):
                return True
        cursor.position = start
        return False

    def skip_tail(self, call: PendingCall) -> Parsing[None]:
        """Skip the brackets, separators and closers that follow a call."""
        cursor = self._cursor
        self.is_in_section = call.is_marked
        self._closers |= call.closers
        while True:
            start = cursor.position
            yield from cursor.skip_gap()
            closer = yield from cursor.skip(self._format.closer, FUNCTION_CLOSER, *self._closers)
            if closer:
                if closer == self._format.closer:
                    self.is_in_section = False
                self._closers.discard(closer)
            elif not (yield from cursor.skip(*"}],;")):
                cursor.position = start
                return

    def _skip_prefix(self, call: PendingCall) -> Parsing[bool]:
        """Skip markers, code fences and the start of a list. Return whether there is a list."""
        cursor = self._cursor
        is_listed = False
        while True:
            if (yield from cursor.skip(self._format.opener, self._format.optional_opener)):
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

    def _read_tagged(self, call: PendingCall) -> Parsing[None]:
        """Read `<function=NAME>`, and then tags or JSON."""
        cursor = self._cursor
        name = yield from read_function_tag(cursor)
        call.set_name(name or "")
        has_opener = call.is_marked
        call.is_marked = True
        yield from cursor.skip_gap()
        if has_opener and not (yield from cursor.at("{")):
            yield from skip_remark(cursor)
        if (yield from cursor.at("{")):
            yield from self._literals.copy_object(call.write)
        elif has_opener and ((yield from cursor.at(*self.markers)) or (yield from cursor.at_end())):
            call.write("{}")
        elif (yield from cursor.at(*PARAMETER_TAGS, FUNCTION_CLOSER, self._format.closer)):
            reader = XmlArgumentReader(cursor, self._format, call.parameters, is_enforced=self._tools.is_enforced)
            yield from reader.copy(call.write)
        else:
            raise ParseError

    def _read_deepseek(self, call: PendingCall) -> Parsing[None]:
        """Read a name, the separator and JSON, or else "function", the separator, a name and JSON in a code block."""
        cursor = self._cursor
        call.is_marked = True
        call.closers.add(DeepSeekCalls.call_closer)
        name = yield from cursor.take_while(is_name_character, LONGEST_NAME)
        yield from cursor.expect(DeepSeekCalls.separator)
        if name == "function" and not (yield from cursor.at("{")):
            name = yield from cursor.take_while(is_name_character, LONGEST_NAME)
        call.set_name(name)
        yield from cursor.skip_gap()
        yield from cursor.skip(FENCE + "json", FENCE)
        yield from cursor.skip_gap()
        yield from self._json.copy_arguments(call.write)
        yield from cursor.take_while(lambda character: character in "`\n", LONGEST_NAME)

    def _read_gemma(self, call: PendingCall) -> Parsing[None]:
        """Read `NAME{key:value}`."""
        cursor = self._cursor
        call.set_name((yield from cursor.take_while(is_name_character, LONGEST_NAME)))
        if not (yield from cursor.at("{", "(")):
            raise ParseError
        yield from GemmaLiteralReader(cursor, self._format.closer).copy_object(call.write)

    def _read_named(self, call: PendingCall, *, is_listed: bool) -> Parsing[None]:
        """Read `NAME[ARGS]{...}`, `NAME{...}`, `NAME(key=value)`, or a name with GLM's tags after it."""
        cursor = self._cursor
        if not call.is_marked:
            ending = "(" if is_listed or self.is_in_section else "[ARGS]"
            starts = [name + ending for name in self._tools.functions]
            if not (yield from cursor.at(*starts, *self._format.unmarked_starts(self._tools.functions))):
                raise ParseError
        name = yield from cursor.take_while(is_name_character, LONGEST_NAME)
        call.set_name(name)
        call.is_marked = True
        if (yield from cursor.at("(")):
            yield from self._literals.copy_object(call.write)
            return
        gap = yield from cursor.skip_gap()
        has_tags = isinstance(self._format, KeyValueCalls)
        if has_tags and (yield from cursor.at(KeyValueCalls.key_opener, KeyValueCalls.closer)):
            yield from copy_key_values(cursor, call, is_enforced=self._tools.is_enforced)
            return
        if (gap or name.endswith(":")) and call.name not in self._tools.functions:
            raise ParseError  # It is a word, and no name.
        if (yield from cursor.skip("[CALL_ID]")):
            yield from cursor.take_while(is_name_character, LONGEST_NAME)
        has_marker = yield from cursor.skip("[ARGS]")
        yield from cursor.skip_gap()
        if has_marker and ((yield from cursor.at(self._format.opener)) or (yield from cursor.at_end())):
            call.write("{}")
        elif has_marker or (yield from cursor.at("{")):
            yield from self._json.copy_arguments(call.write)
        else:
            raise ParseError
