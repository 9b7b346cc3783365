"""Applies stop strings to a reply's content, and not to its reasoning or its tool calls."""

from collections import deque
from collections.abc import Sequence

from tokenplane_engine.frontends.openai.parsing.reply import Reader
from tokenplane_engine.text.stop_strings import StopStrings


class ContentStops:
    """Passes a reply on as it was written, up to the first stop string in its content. It is a `StopFilter`."""

    def __init__(self, reader: Reader, stops: Sequence[str]) -> None:
        self._reader = reader
        self._stops = StopStrings(stops)
        self._unread: deque[str] = deque()  # The characters that the reader has not classified yet.
        self._position = 0
        self.found: str | None = None

    def push(self, text: str, *, finish_reason: str | None, may_stop: bool) -> str:
        """Return the text that is sure to come before any stop."""
        self._unread.extend(text)
        passed = []
        for part in self._reader.push(text, finish_reason):
            content = part.text if part.kind == "content" else ""
            passed.append(self._pass_until(part.end - len(content)))
            if content:
                passed.append(self._stops.push(self._take(len(content)), finish_reason=None, may_stop=may_stop))
                self.found = self._stops.found
                if self.found:
                    return "".join(passed)
        if finish_reason:
            passed += [self._stops.release(), *self._unread]
        return "".join(passed)

    def _pass_until(self, position: int) -> str:
        """Pass on text that is no content, together with the content that was held before it."""
        if position <= self._position:
            return ""
        return self._stops.release() + self._take(position - self._position)

    def _take(self, length: int) -> str:
        self._position += length
        return "".join([self._unread.popleft() for _ in range(length)])
