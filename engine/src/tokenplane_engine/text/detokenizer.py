"""Turns one output's tokens into text as they come, holding back what may still change."""

from collections.abc import Sequence

from tokenplane_engine.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes a short window: the tokens that gave the last text, for context, and those since."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], shown: Sequence[int] = ()) -> None:
        """Special tokens are left out, except for those that are `shown`."""
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_ids.difference(shown) if shown else tokenizer.special_ids
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []
        # A token's leading space depends on there being one before it. A character takes up to 4 tokens.
        tail = [token for token in prompt[-8:] if token not in tokenizer.special_ids]
        for count in range(1, 5):
            if _INCOMPLETE not in (text := tokenizer.decode(tail[-count:])):
                self._context, self._context_text = tail[-count:], text
                break

    def push(self, tokens: Sequence[int], *, final: bool) -> str:
        """The new text. Part of a character is held until the rest comes, or the output ends."""
        self._pending += (token for token in tokens if token not in self._hidden)
        text = self._tokenizer.decode(self._context + self._pending)
        if text.endswith(_INCOMPLETE) and not final:
            return ""
        new = text[len(self._context_text) :]
        if not text.startswith(self._context_text):  # Stray bytes spoil the whole run of bytes that they join.
            new = self._tokenizer.decode(self._pending)
        if new:
            self._context, self._pending = self._pending, []
            self._context_text = self._tokenizer.decode(self._context)
        return new


class StopStrings:
    """Passes text on, except for a stop string and any ending that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str, *, final: bool) -> str:
        text = self._held + text
        # The stop that is complete first wins, so that the cut does not depend on how tokens split the text.
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(matches)[1]]
        cut = len(text)
        if not final:
            first = max(0, cut - max(map(len, self._stops), default=0) + 1)
            starts = (at for at in range(first, cut) if any(stop.startswith(text[at:]) for stop in self._stops))
            cut = next(starts, cut)
        self._held = text[cut:]
        return text[:cut]
