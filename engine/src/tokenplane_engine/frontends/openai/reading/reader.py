"""Splits a reply into reasoning, content and tool calls as it comes. How it was cut into pieces changes nothing."""

import math
import re
from typing import Literal, NamedTuple

from tokenplane_engine.frontends.openai.reading.calls import FENCE, CallReader
from tokenplane_engine.frontends.openai.reading.cursor import Cursor, Reading, Unreadable
from tokenplane_engine.frontends.openai.tool_formats import PYTHON_TAG
from tokenplane_engine.frontends.openai.tools import Tools

Kind = Literal["reasoning", "content", "name", "arguments", "complete"]

_LONGEST_DRAFT = 400
"""A call inside the reasoning is held, since it may be a draft. One with more characters is taken as meant."""
_REREADS = 8
"""What proves to be no call is read again, but only so many times the reply's length, which keeps the work linear."""
_LONGEST_PART = 256
"""Characters of one kind are joined into parts of about this length."""
_MARKUP_STARTS = "<[{`"
_CUT_MARKUP = re.compile(r"<.|\[T|\{.", re.DOTALL)


class Part(NamedTuple):
    kind: Kind
    """A call is a "name", its "arguments" as JSON, and "complete" unless they were cut short or went wrong."""
    text: str
    end: int
    """How far the reply had been read. Content is the text just before this place."""


class ReplyReader:
    """White space next to a marker is dropped, and what cannot be read as a call stays text."""

    def __init__(self, thinking: tuple[str, str] | None, tools: Tools | None, *, is_thinking: bool) -> None:
        """`thinking` has the markers around reasoning, and `is_thinking` says that the prompt has opened it."""
        self._opener, self._closer = thinking or ("", "")
        self._tools = tools
        self._cursor = Cursor()
        self._calls = CallReader(self._cursor, tools) if tools else None
        self._parts: list[Part] = []
        self._held: list[Part] | None = None  # The parts of a call that may prove to be none.
        self._room = math.inf  # How many more characters may be held.
        self._reread = 0
        self._has_call = False
        self._has_content = False
        self._is_in_fence = False
        self._reading = self._read(is_thinking)

    def push(self, text: str, finish_reason: str | None) -> list[Part]:
        self._cursor.is_cut = finish_reason not in (None, "stop")
        self._cursor.add(text, final=finish_reason is not None)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, is_thinking: bool) -> Reading[None]:
        cursor = self._cursor
        if self._opener and not is_thinking:
            yield from cursor.skip_gap()
            is_thinking = bool((yield from cursor.at(self._opener, self._closer)))
            cursor.position = 0
        if is_thinking:
            yield from self._read_reasoning()
        yield from self._read_answer()

    def _read_reasoning(self) -> Reading[None]:
        """Read each block of reasoning that comes next, with its markers."""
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

    def _read_thought(self) -> Reading[None]:
        """Read up to the closer, or up to calls that the model makes without closing its reasoning."""
        cursor = self._cursor
        draft: list[Part] = []
        while True:
            start, cursor.ran_out = cursor.position, False
            yield from cursor.skip_gap()
            if (yield from cursor.skip(self._closer)):
                return
            if not (yield from cursor.peek()):
                self._emit("reasoning", cursor.since(start))
                if not cursor.is_cut:
                    self._parts += draft  # No answer came, so the last call was meant after all.
                return
            if self._calls and (yield from cursor.at(*self._calls.markers)):
                calls = yield from self._read_calls_in_thought(self._calls)
                if calls is None:
                    return
                draft = calls or draft
            else:
                cursor.position += 1
                cursor.skip_ready(_is_plain)
            self._emit("reasoning", cursor.since(start))

    def _read_calls_in_thought(self, calls: CallReader) -> Reading[list[Part] | None]:
        """Return None if the calls here end the reasoning. Else read on, and return them as a draft."""
        cursor = self._cursor
        self._hold(0 if self._tools and self._tools.is_enforced else _LONGEST_DRAFT)
        if not (yield from self._read_call(calls)):
            self._held = None
            return []
        while self._held is not None:
            end = cursor.position
            yield from cursor.skip_gap()
            if (yield from cursor.skip(self._closer)):
                yield from cursor.skip_gap()
                is_draft = bool((yield from cursor.at(*calls.markers)))  # The answer has calls of its own.
            elif not (yield from cursor.peek()):
                is_draft = False
            elif (yield from self._read_call(calls)):
                continue
            else:
                is_draft = True
            cursor.position = end
            if is_draft:
                draft, self._held = self._held, None
                calls.is_in_section = False
                return draft
            self._release()
        return None

    def _read_answer(self) -> Reading[None]:
        cursor = self._cursor
        follows_text = False
        while True:
            start, cursor.ran_out = cursor.position, False
            if self._calls:
                yield from cursor.skip_gap()
            character = yield from cursor.peek()
            if not character:
                self._emit("content", "" if self._has_call else cursor.since(start))
                return
            if self._has_call and not self._has_content:
                start = cursor.position
            if (yield from self._skip_late_reasoning()):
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

    def _skip_late_reasoning(self) -> Reading[bool]:
        """Read a closer that follows a call, or Mistral's reasoning, which may follow some content."""
        if self._has_call and (yield from self._cursor.skip(self._closer)):
            return True
        if self._opener == "[THINK]" and (yield from self._cursor.at(self._opener)):
            yield from self._read_reasoning()
            return True
        return False

    def _read_call_in_answer(self, calls: CallReader, *, follows_text: bool) -> Reading[bool]:
        """Read a call and return True, or else move past at least one character of content."""
        assert self._tools
        cursor, form, start = self._cursor, self._tools.format, self._cursor.position
        if (yield from cursor.at(PYTHON_TAG)):
            if not (yield from self._read_call(calls)):
                cursor.position = max(cursor.position, start + len(PYTHON_TAG))
            return True
        if self._has_call and (yield from calls.skip_stray_closer()):
            return True
        if (yield from cursor.at(*calls.markers)):
            return (yield from self._read_call(calls))
        if self._tools.is_enforced:
            # The grammar holds only marked calls to their schemas, and those that start a reply with no markers.
            is_first = not (form.opener or follows_text) and (yield from cursor.at("{"))
            if is_first or calls.is_in_section:
                return (yield from self._read_call(calls))
            return self._give_up(start)
        is_fence = yield from cursor.at(FENCE)
        # In prose, an object with no marker is more often an example, unless the format has no markers.
        needs_closer = follows_text and bool(form.opener)
        if not (is_fence and self._is_in_fence) and (yield from self._read_call(calls, needs_closer=needs_closer)):
            return True
        if is_fence:
            self._is_in_fence = not self._is_in_fence
            cursor.position = max(cursor.position, start + len(FENCE))
        return False

    def _read_call(self, calls: CallReader, *, needs_closer: bool = False) -> Reading[bool]:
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
        except Unreadable:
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
        self._reread += cursor.position - start
        if self._reread <= _REREADS * cursor.position or cursor.position == start:
            cursor.position = start + 1
        return False

    def _hold(self, room: float) -> None:
        self._held, self._room = [], room

    def _release(self) -> None:
        held, self._held = self._held or [], None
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
        self._room -= len(text)
        if self._room < 0:
            self._release()


def _is_plain(character: str) -> bool:
    return character not in _MARKUP_STARTS and not character.isspace()


def _continues(last: Part, part: Part) -> bool:
    is_adjacent = part.kind != "content" or last.end + len(part.text) == part.end
    return last.kind == part.kind and is_adjacent and len(last.text) < _LONGEST_PART
