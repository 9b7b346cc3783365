"""Splits a reply into reasoning, content and tool calls as it comes. How it was cut into pieces changes nothing."""

import math
import re
from typing import Literal, NamedTuple, Protocol

from tokenplane_engine.frontends.openai.parsing.calls import FENCE, CallReader
from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, ParseError, Parsing
from tokenplane_engine.frontends.openai.tools import Tools

Kind = Literal["reasoning", "content", "name", "arguments", "complete"]

_LONGEST_TENTATIVE_CALL = 400
"""A call inside the reasoning is held back, since the model may only be considering it. A longer one is sent."""
_REREADS = 8
"""Text that proves to be no call is read again, up to this many times the reply's length, so the work is linear."""
_LONGEST_PART = 256
"""Characters of one kind are joined into parts of about this length."""
_MARKUP_STARTS = "<[{`"
_CUT_MARKUP = re.compile(r"<.|\[T|\{.", re.DOTALL)


class Part(NamedTuple):
    """Holds a stretch of a reply that is all of one kind."""

    kind: Kind
    """A call is a "name", its "arguments" as JSON, and "complete" unless they were cut short or went wrong."""
    text: str
    end: int
    """How far the reply had been read. Content is the text just before this place."""


class Reader(Protocol):
    """Splits one reply into parts."""

    def push(self, text: str, finish_reason: str | None) -> list[Part]:
        """Take the next piece of the reply, and return the parts that are now certain."""


class ReplyReader:
    """Parses one reply. White space next to a marker is dropped, and what cannot be read as a call stays text."""

    def __init__(
        self,
        thinking: tuple[str, str] | None,
        tools: Tools | None,
        *,
        is_thinking: bool,
        answer_tags: tuple[str, ...] = (),
    ) -> None:
        """`thinking` has the markers around reasoning, and `is_thinking` says that the prompt has opened it.

        The `answer_tags` are dropped from an answer that follows reasoning.
        """
        self._opener, self._closer = thinking or ("", "")
        self._tools = tools
        self._cursor = Cursor()
        self._calls = CallReader(self._cursor, tools) if tools else None
        self._parts: list[Part] = []
        self._held: list[Part] | None = None  # The parts of a call that may prove to be none.
        self._hold_limit = math.inf  # How many more characters may be held.
        self._reread_length = 0
        self._has_call = False
        self._has_content = False
        self._is_in_fence = False
        self._parser = self._read(is_thinking, answer_tags)

    def push(self, text: str, finish_reason: str | None) -> list[Part]:
        """Take the next piece of the reply, and return the parts that are now certain."""
        self._cursor.is_cut = finish_reason not in (None, "stop")
        self._cursor.add(text, final=finish_reason is not None)
        next(self._parser, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, is_thinking: bool, answer_tags: tuple[str, ...]) -> Parsing[None]:
        cursor = self._cursor
        if self._opener and not is_thinking:
            yield from cursor.skip_gap()
            is_thinking = bool((yield from cursor.at(self._opener, self._closer)))
            cursor.position = 0
        if is_thinking:
            yield from self._read_reasoning()
        yield from self._read_answer(answer_tags if is_thinking else ())

    def _read_reasoning(self) -> Parsing[None]:
        """Read each section of reasoning that comes next, with its markers."""
        cursor = self._cursor
        while True:
            yield from cursor.skip_spaces()
            if (yield from cursor.skip(self._opener)):
                continue
            yield from self._read_thought()
            if self._has_call:
                return
            yield from cursor.skip_spaces()
            if not (yield from cursor.at(self._opener, self._closer)):
                return

    def _read_thought(self) -> Parsing[None]:
        """Read up to the closer, or up to calls that the model makes without closing its reasoning."""
        cursor = self._cursor
        tentative: list[Part] = []
        while True:
            start = cursor.position
            cursor.ran_out = False
            yield from cursor.skip_gap()
            if (yield from cursor.skip(self._closer)):
                return
            if not (yield from cursor.peek()):
                self._emit("reasoning", cursor.since(start))
                if not cursor.is_cut:
                    self._parts += tentative  # No answer came, so the last call was meant after all.
                return
            if self._calls and (yield from cursor.at(*self._calls.markers)):
                calls = yield from self._read_calls_in_thought(self._calls)
                if calls is None:
                    return
                tentative = calls or tentative
            else:
                cursor.position += 1
                cursor.skip_ready(_is_plain)
            self._emit("reasoning", cursor.since(start))

    def _read_calls_in_thought(self, calls: CallReader) -> Parsing[list[Part] | None]:
        """Read calls inside the reasoning. Return None if they end it, and otherwise their parts, as tentative."""
        cursor = self._cursor
        self._hold(0 if self._tools and self._tools.is_enforced else _LONGEST_TENTATIVE_CALL)
        if not (yield from self._read_call(calls)):
            self._held = None
            return []
        while self._held is not None:
            end = cursor.position
            yield from cursor.skip_gap()
            if (yield from cursor.skip(self._closer)):
                yield from cursor.skip_gap()
                is_tentative = bool((yield from cursor.at(*calls.markers)))  # The answer has calls of its own.
            elif not (yield from cursor.peek()):
                is_tentative = False
            elif (yield from self._read_call(calls)):
                continue
            else:
                is_tentative = True
            cursor.position = end
            if is_tentative:
                tentative, self._held = self._held, None
                calls.is_in_section = False
                return tentative
            self._release()
        return None

    def _read_answer(self, dropped_tags: tuple[str, ...]) -> Parsing[None]:
        """Read the content and the calls that follow the reasoning, to the end of the reply."""
        cursor = self._cursor
        follows_text = False
        while True:
            start = cursor.position
            cursor.ran_out = False
            if self._calls:
                yield from cursor.skip_gap()
            character = yield from cursor.peek()
            if not character:
                self._emit("content", "" if self._has_call else cursor.since(start))
                return
            if self._has_call and not self._has_content:
                start = cursor.position
            if (yield from self._skip_late_reasoning()) or (yield from cursor.skip(*dropped_tags)):
                continue
            if self._calls and (not follows_text or character in _MARKUP_STARTS):
                if (yield from self._read_call_in_answer(self._calls, follows_text=follows_text)):
                    follows_text = False
                    continue
                self._calls.is_in_section = False
            else:
                cursor.position += 1
                cursor.skip_ready(_is_plain)
            self._emit("content", cursor.since(start))
            follows_text = True

    def _skip_late_reasoning(self) -> Parsing[bool]:
        """Read a closer that follows a call, or reasoning in `[THINK]`, which may follow some content."""
        if self._has_call and (yield from self._cursor.skip(self._closer)):
            return True
        if self._opener == "[THINK]" and (yield from self._cursor.at(self._opener)):
            yield from self._read_reasoning()
            return True
        return False

    def _read_call_in_answer(self, calls: CallReader, *, follows_text: bool) -> Parsing[bool]:
        """Read a call and return True, or else move past at least one character of content."""
        assert self._tools
        cursor = self._cursor
        tool_format = self._tools.format
        start = cursor.position
        if (yield from cursor.at(tool_format.optional_opener)):
            if not (yield from self._read_call(calls)):
                cursor.position = max(cursor.position, start + len(tool_format.optional_opener))
            return True
        if self._has_call and (yield from calls.skip_stray_closer()):
            return True
        if (yield from cursor.at(*calls.markers)):
            return (yield from self._read_call(calls))
        if self._tools.is_enforced:
            # The grammar holds only marked calls to their schemas, and those that start a reply with no markers.
            starts = () if tool_format.opener or follows_text else tool_format.unmarked_starts(self._tools.functions)
            is_first = yield from cursor.at(*starts)
            if is_first or calls.is_in_section:
                return (yield from self._read_call(calls))
            return self._give_up(start)
        is_fence = yield from cursor.at(FENCE)
        # In prose, an object with no marker is more often an example, unless the format has no markers.
        needs_closer = follows_text and bool(tool_format.opener)
        if not (is_fence and self._is_in_fence) and (yield from self._read_call(calls, needs_closer=needs_closer)):
            return True
        if is_fence:
            self._is_in_fence = not self._is_in_fence
            cursor.position = max(cursor.position, start + len(FENCE))
        return False

    def _read_call(self, calls: CallReader, *, needs_closer: bool = False) -> Parsing[bool]:
        """Read a call and return True, or else move past at least one character, which starts no call."""
        start = self._cursor.position

        def announce(name: str) -> None:
            if needs_closer and not call.is_marked:
                self._hold(math.inf)
            self._emit("name", name)

        call = yield from calls.begin(announce, lambda text: self._emit("arguments", text))
        earlier = None if self._held is None else list(self._held)
        try:
            yield from calls.read(call)
            self._emit("complete", "")
            if needs_closer and not call.is_marked:
                yield from calls.expect_closer(call)
                self._release()
        except ParseError:
            if self._held is not None or not call.is_announced:
                self._held = earlier
                return self._give_up(start)
            yield from calls.read_broken(call)
        yield from calls.skip_tail(call)
        return True

    def _give_up(self, start: int) -> bool:
        """Deal with text that is no call. Return True if it is dropped, as the start of a call that was cut short."""
        cursor = self._cursor
        rest = cursor.rest(start) if cursor.is_cut and cursor.ran_out else ""
        if _CUT_MARKUP.search(rest) or (self._has_call and rest == "<"):
            cursor.position = start + len(rest)
            return True
        self._reread_length += cursor.position - start
        if self._reread_length <= _REREADS * cursor.position or cursor.position == start:
            cursor.position = start + 1
        return False

    def _hold(self, limit: float) -> None:
        """Hold back the parts that follow, until they are released or have more than `limit` characters."""
        self._held = []
        self._hold_limit = limit

    def _release(self) -> None:
        """Send the parts that were held back."""
        held = self._held or []
        self._held = None
        self._parts += held
        self._has_call |= bool(held)

    def _emit(self, kind: Kind, text: str) -> None:
        if not text and kind != "complete":
            return
        part = Part(kind, text, self._cursor.position)
        if self._held is None:
            if self._parts and _continues(self._parts[-1], part):
                part = part._replace(text=self._parts.pop().text + text)
            self._parts.append(part)
            self._has_call |= kind == "name"
            self._has_content |= kind == "content"
            return
        self._held.append(part)
        self._hold_limit -= len(text)
        if self._hold_limit < 0:
            self._release()


def _is_plain(character: str) -> bool:
    """Return whether `character` can be neither the start of markup nor the white space before it."""
    return character not in _MARKUP_STARTS and not character.isspace()


def _continues(last: Part, part: Part) -> bool:
    """Return whether `part` can be joined to `last`."""
    is_adjacent = part.kind != "content" or last.end + len(part.text) == part.end
    return last.kind == part.kind and is_adjacent and len(last.text) < _LONGEST_PART
