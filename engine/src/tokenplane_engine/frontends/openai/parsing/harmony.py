"""Splits a reply in gpt-oss's harmony format into reasoning, content and tool calls as it comes."""

import re

from tokenplane_engine.frontends.openai.harmony import CHANNEL, END, MARKERS, MESSAGE, REPLY_ENDS, START
from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, Parsing
from tokenplane_engine.frontends.openai.parsing.literals import is_json
from tokenplane_engine.frontends.openai.parsing.reply import Kind, Part

_HEADER_STARTS = (START, CHANNEL, MESSAGE, " to=")
_BODY_ENDS = (END, *REPLY_ENDS, START, CHANNEL)
"""A model may start its next message without ending the last."""
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")
_ANALYSIS = re.compile(re.escape(CHANNEL) + r"\s*analysis")


class HarmonyReader:
    """Parses one reply. A message with a recipient is a call, the analysis channel is reasoning, the rest content."""

    def __init__(self, *, reads_calls: bool, is_thinking: bool) -> None:
        """`is_thinking` says that the prompt ends inside a message of the analysis channel."""
        self._reads_calls = reads_calls
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._has_reasoning = False
        self._parser = self._read("reasoning" if is_thinking else "content")

    def push(self, text: str, finish_reason: str | None) -> list[Part]:
        """Take the next piece of the reply, and return the parts that are now certain."""
        self._cursor.is_cut = finish_reason not in (None, "stop")
        self._cursor.add(text, final=finish_reason is not None)
        next(self._parser, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, first_kind: Kind) -> Parsing[None]:
        cursor = self._cursor
        if not (yield from cursor.at(*_HEADER_STARTS)):  # The reply continues a message.
            yield from self._read_body(first_kind)
        while (yield from cursor.peek()):
            header = yield from self._read_header()
            if header is None:
                return
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] != "assistant" and self._reads_calls:
                yield from self._read_call(recipient[1])
            elif _ANALYSIS.search(header):
                self._emit("reasoning", "\n" if self._has_reasoning else "")
                yield from self._read_body("reasoning")
            else:
                yield from self._read_body("content")

    def _read_header(self) -> Parsing[str | None]:
        """Read up to a message's body. Return None if the reply ends first."""
        cursor = self._cursor
        start = cursor.position
        while not (yield from cursor.skip(MESSAGE)):
            if not (yield from cursor.peek()):
                return None
            cursor.position += 1
        return cursor.since(start)

    def _read_call(self, name: str) -> Parsing[None]:
        cursor = self._cursor
        yield from cursor.skip_spaces()
        is_empty = not (yield from cursor.peek()) or (yield from cursor.at(*_BODY_ENDS))
        if is_empty and cursor.ran_out and cursor.is_cut:
            return
        self._emit("name", name)
        if is_empty:
            self._emit("arguments", "{}")
        arguments = yield from self._read_body("arguments")
        if is_empty or is_json(arguments):
            self._parts.append(Part("complete", "", cursor.position))

    def _read_body(self, kind: Kind) -> Parsing[str]:
        """Pass on a message's body as `kind`, move past its end, and return it."""
        cursor = self._cursor
        first = cursor.position
        while (yield from cursor.peek()) and not (yield from cursor.at(*_BODY_ENDS)):
            if (yield from cursor.skip(*MARKERS)):  # One that is out of place is no text either.
                continue
            start = cursor.position
            cursor.position += 1
            cursor.skip_ready(lambda character: character != "<")
            self._emit(kind, cursor.since(start))
        body = cursor.since(first)
        yield from cursor.skip(END, *REPLY_ENDS)
        return body

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text, self._cursor.position))
            self._has_reasoning |= kind == "reasoning"
