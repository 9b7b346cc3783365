"""Reads arguments that have a tag each: `<parameter=KEY>`, the value, and `</parameter>`.

Nothing is escaped in a value, so it may hold these same tags. A tag ends the value only if what follows fits.
"""

from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, ParseError, Parsing, Write
from tokenplane_engine.frontends.openai.parsing.literals import escape
from tokenplane_engine.frontends.openai.parsing.xml_tags import (
    FUNCTION_CLOSER,
    FUNCTION_TAGS,
    PARAMETER_CLOSER,
    PARAMETER_TAGS,
    read_closing_tag,
    read_function_tag,
    read_parameter_tag,
    read_tag_name,
    skip_remark,
)
from tokenplane_engine.frontends.openai.parsing.xml_values import ValueWriter
from tokenplane_engine.frontends.openai.tool_formats import ToolFormat
from tokenplane_engine.frontends.openai.tool_parameters import Parameters
from tokenplane_engine.frontends.openai.xml_calls import VALUE_END


class XmlArgumentReader:
    """Reads the arguments of one call, and writes them as a JSON object."""

    def __init__(self, cursor: Cursor, tool_format: ToolFormat, parameters: Parameters, *, is_enforced: bool) -> None:
        self._cursor = cursor
        self._format = tool_format
        self._parameters = parameters
        self._is_enforced = is_enforced
        self._keys: set[str] = set()
        self._start_value("", starts_on_new_line=False)

    def copy(self, write: Write) -> Parsing[None]:
        """Read the arguments to the end of the call, and pass their JSON to `write` as they are read."""
        cursor = self._cursor
        write("{")
        while True:
            yield from cursor.skip_spaces()
            key = yield from self._read_key()
            if key is None:
                break
            if not key:
                raise ParseError
            separator = ", " if self._keys else ""
            self._keys.add(key)
            write(f'{separator}"{escape(key)}": ')
            value = ValueWriter(self._parameters.describe(key), write, is_enforced=self._is_enforced)
            yield from self._read_value(key, value.add)
            value.close()
        if not ((yield from cursor.skip(FUNCTION_CLOSER)) or (yield from self._at_end_of_call(may_have_text=True))):
            raise ParseError
        write("}")

    def _read_key(self) -> Parsing[str | None]:
        return (yield from read_parameter_tag(self._cursor, self._parameters.properties))

    def _start_value(self, key: str, *, starts_on_new_line: bool) -> None:
        self._key = key
        self._starts_on_new_line = starts_on_new_line
        self._quoted_calls = 0  # How many calls that the value quotes are open.
        self._has_tag = False  # Whether the value contains a parameter's opening tag.
        self._has_closer = False  # Whether it contains a parameter's or a call's closing tag.
        self._may_have_ended = False  # Whether the value has a closer of its own in just the place of the format's.
        self._open_elements: set[str] = set()  # The names of the value's own tags, such as those of HTML.

    def _read_value(self, key: str, add: Write) -> Parsing[None]:
        cursor = self._cursor
        line_break = yield from cursor.skip("\n", "\r\n")
        self._start_value(key, starts_on_new_line=bool(line_break))
        first = cursor.position
        while True:
            start = cursor.position
            if (yield from cursor.peek()) in ("\r", "\n", "<"):
                if (yield from self._skip_end_of_value(line_break or "\n", is_empty=start == first)):
                    return
                if cursor.ran_out and cursor.is_cut:
                    raise ParseError
                cursor.position = start
                yield from self._note_markup()
                cursor.position = start
            add((yield from cursor.take()))

    def _skip_end_of_value(self, line_break: str, *, is_empty: bool) -> Parsing[bool]:
        """Return whether the value ends here. If so, move past its closer. If not, the cursor may be anywhere."""
        cursor = self._cursor
        if self._is_enforced:
            return bool((yield from cursor.skip(VALUE_END)))
        if self._quoted_calls:
            return False
        starts_line = bool((yield from cursor.skip(line_break, "\n"))) or (is_empty and self._starts_on_new_line)
        start = cursor.position
        if (yield from self._skip_closer()):
            is_exact = cursor.since(start) == PARAMETER_CLOSER
            if is_exact and starts_line:
                yield from cursor.skip("\n" + PARAMETER_CLOSER)  # It was written twice.
            is_expected = starts_line or not self._starts_on_new_line
            if is_exact and is_expected and not self._has_tag:
                return (yield from self._follows_exact_closer())
            start = cursor.position
            has_ended = yield from self._follows_closer(is_expected=is_expected and is_exact)
        else:
            cursor.position = start
            has_ended = yield from self._follows_missing_closer(starts_line=starts_line)
        cursor.position = start
        return has_ended

    def _skip_closer(self) -> Parsing[bool]:
        """Skip `</parameter>`, a slip of it such as `</parameter1>`, or a closing tag that is named for the key."""
        name = yield from read_closing_tag(self._cursor)
        if name == "parameter":
            return True
        return (name == self._key or name.startswith("parameter")) and name not in self._open_elements

    def _follows_exact_closer(self) -> Parsing[bool]:
        """Return whether the value ends at a closer in just the right place. A remark may precede the next tag."""
        cursor = self._cursor
        start = cursor.position
        has_ended = yield from self._follows_closer(is_expected=True)
        cursor.position = start
        if not has_ended and (yield from skip_remark(cursor)):
            start = cursor.position
            has_ended = self._is_awaited((yield from self._read_key()))
            cursor.position = start
        self._may_have_ended |= not has_ended
        return has_ended

    def _follows_closer(self, *, is_expected: bool) -> Parsing[bool]:
        """Return whether what follows a closer shows that the value has ended.

        `is_expected` says that the closer is spelt rightly, and stands where the format puts it.
        """
        gap = yield from self._cursor.skip_gap()
        key = yield from self._read_key()
        if key is None:
            return (yield from self._at_end_of_call(may_have_text=is_expected))
        if self._is_awaited(key):
            return True
        return not self._has_tag and (is_expected or "\n" in gap)

    def _follows_missing_closer(self, *, starts_line: bool) -> Parsing[bool]:
        """Return whether what follows shows that the value has ended, although it has no closer."""
        if self._starts_on_new_line and not starts_line:
            return False
        if self._has_closer and not self._may_have_ended:
            return False
        key = yield from self._read_key()
        if key is not None:
            has_ended = self._is_awaited(key) or not self._parameters.properties
        elif (yield from self._cursor.at(FUNCTION_CLOSER, self._format.closer)):
            has_ended = yield from self._at_end_of_call(may_have_text=False)
        else:
            has_ended = starts_line and (yield from self._cursor.at_end())
        if has_ended and self._may_have_ended:
            raise ParseError  # The value may have taken in text that follows its end, and that has been sent.
        return has_ended

    def _at_end_of_call(self, *, may_have_text: bool) -> Parsing[bool]:
        """Return whether closers come next, and then the end or another call, or any text if `may_have_text`."""
        cursor = self._cursor
        start = cursor.position
        has_function_closer = yield from cursor.skip(FUNCTION_CLOSER)
        yield from cursor.skip_gap()
        has_call_closer = yield from cursor.skip(self._format.closer)
        if may_have_text and (has_function_closer or has_call_closer):
            is_end = True
        else:
            yield from cursor.skip_gap()
            is_end = bool((yield from cursor.at(self._format.opener, *FUNCTION_TAGS)))
            if not (yield from cursor.peek()):
                is_end = bool(has_function_closer or has_call_closer) or not cursor.is_cut
        cursor.position = start
        return is_end

    def _note_markup(self) -> Parsing[None]:
        """Keep track of the tags that are part of the value."""
        cursor = self._cursor
        if (yield from cursor.at(*PARAMETER_TAGS)):
            self._has_tag = True
        elif (yield from cursor.at(PARAMETER_CLOSER, self._format.closer)):
            self._has_closer = True
        elif (yield from cursor.at(FUNCTION_CLOSER)):
            self._quoted_calls = max(0, self._quoted_calls - 1)
        elif (yield from read_function_tag(cursor)) is not None:
            yield from cursor.skip_gap()
            if (yield from cursor.at(*PARAMETER_TAGS)):
                self._quoted_calls += 1
        elif (yield from cursor.skip("<")):
            self._open_elements.add((yield from read_tag_name(cursor)))

    def _is_awaited(self, key: str | None) -> bool:
        """Return whether `key` is a declared parameter that the call has not given yet."""
        return key in self._parameters.properties and key not in self._keys
