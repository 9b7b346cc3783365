"""Finds stop strings in text that comes piece by piece, in time that is linear in the text."""

import functools
from collections.abc import Sequence


class StopStrings:
    """Passes text on, except for a stop string and any ending that may be the start of one.

    It runs a Knuth-Morris-Pratt search for each stop. A shallow copy goes on independently.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._searches = [(stop, _fallbacks(stop)) for stop in stops]
        self._matched = [0] * len(stops)  # For each stop, how many of its characters the text ends with.
        self._held = ""
        self.found: str | None = None
        """The stop string that ended the text."""

    def push(self, text: str, *, finish_reason: str | None, may_stop: bool) -> str:
        """Return the text that is sure to come before any stop. Without `may_stop`, a stop that ends here is text."""
        unsent = self._held + text
        matches = []
        matched = []
        for (stop, fallbacks), count in zip(self._searches, self._matched, strict=True):
            if count or stop[0] in text:
                for end, character in enumerate(text, len(self._held) + 1):
                    count = _extend(stop, fallbacks, count, character)
                    if count == len(stop):
                        matches.append((end, end - count, stop))
                        count = fallbacks[count]
            matched.append(count)
        if matches and may_stop:
            # The stop that is complete first wins, so that the cut does not depend on how tokens split the text.
            _, start, self.found = min(matches)
            return unsent[:start]
        self._matched = matched
        self._held = unsent
        if finish_reason:
            return self.release()
        return self._send(len(unsent) - max(matched, default=0))

    def release(self) -> str:
        """Return all the text that is held. No stop can then span this point."""
        self._matched = [0] * len(self._searches)
        return self._send(len(self._held))

    def _send(self, length: int) -> str:
        sent, self._held = self._held[:length], self._held[length:]
        return sent


def _extend(stop: str, fallbacks: list[int], count: int, character: str) -> int:
    """Return how much of `stop` is matched after `character`, if `count` characters were matched before it."""
    while count and stop[count] != character:
        count = fallbacks[count]
    return count + 1 if stop[count] == character else 0


@functools.lru_cache(maxsize=256)
def _fallbacks(stop: str) -> list[int]:
    """Return, for each length of a match, the longest shorter match that ends at the same place."""
    fallbacks = [0, 0]
    for character in stop[1:]:
        fallbacks.append(_extend(stop, fallbacks, fallbacks[-1], character))
    return fallbacks
