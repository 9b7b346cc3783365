"""Splits a reply into reasoning, content and tool calls as it comes. How it was cut into pieces changes nothing."""

from typing import NamedTuple

from tokenplane_engine.api.tool_formats import Schemas, ToolCall, ToolFormat


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class ReplyReader:
    """White space next to a marker is dropped. From the first call on, all is held until the reply ends."""

    def __init__(
        self, thinking: tuple[str, str] | None, calls: ToolFormat | None, schemas: Schemas, *, is_thinking: bool
    ) -> None:
        """`is_thinking` says that the prompt ends with the first marker of `thinking`."""
        self._opener, self._closer = thinking or ("", "")
        self._format = calls
        self._schemas = schemas
        self._state = "reasoning" if is_thinking else "undecided" if thinking else "content"
        self._held = ""
        self._after_marker = is_thinking
        self._has_content = False

    def push(self, text: str, *, final: bool) -> Parts:
        self._held += text
        if self._state == "undecided":
            self._decide(final)
        reasoning = self._reasoning(final) if self._state == "reasoning" else ""
        content = self._content(final) if self._state == "content" else ""
        rest, calls = self._calls() if self._state == "calls" and final else ("", [])
        return Parts(reasoning, content + rest, calls)

    def _decide(self, final: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(self._opener):
            self._state, self._held, self._after_marker = "reasoning", start[len(self._opener) :], True
        elif final or not self._opener.startswith(start):
            self._state = "content"

    def _reasoning(self, final: bool) -> str:
        text, found = self._until(self._closer, final)
        if found:
            self._state, self._held, self._after_marker = "content", self._held.lstrip()[len(self._closer) :], True
        return text

    def _content(self, final: bool) -> str:
        if self._format and not self._format.opener and not self._has_content:
            if not (start := self._held.lstrip()) and not final:
                return ""
            if start.startswith("{"):
                self._state, self._held = "calls", start if self._after_marker else self._held
                return ""
        text, found = self._until(self._format.opener if self._format else "", final)
        self._state = "calls" if found else "content"
        self._has_content |= bool(text)
        return text

    def _until(self, marker: str, final: bool) -> tuple[str, bool]:
        """Take the text that surely comes before `marker` and its white space, and say whether the marker is here."""
        held = self._held.lstrip() if self._after_marker else self._held
        self._after_marker &= not held
        cut = at = held.find(marker) if marker else -1
        if at < 0:
            starts = range(max(0, len(held) - len(marker) + 1), 0 if final else len(held))
            cut = next((start for start in starts if marker.startswith(held[start:])), len(held))
        text = held[:cut].rstrip() if at >= 0 or (marker and not final) else held[:cut]
        self._held = held[len(text) :]
        return text, at >= 0

    def _calls(self) -> tuple[str, list[ToolCall]]:
        """What cannot be read as a call stays text."""
        assert self._format
        text, opener, at = self._held, self._format.opener, 0
        rest, calls = "", list[ToolCall]()
        while at < len(text) and (start := text.find(opener, at)) >= 0:
            try:
                more, end = self._format.read(text, start + len(opener), self._schemas)
                rest, calls = rest + text[at:start].rstrip(), calls + more
            except (ValueError, RecursionError):
                end = start + len(opener) if opener else len(text)
                rest += text[at:end]
            at = end
        return rest + text[at:].rstrip() if calls else text, calls
