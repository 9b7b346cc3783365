"""Builds a grammar in llguidance's Lark syntax, rule by rule."""

import json
import re
from collections.abc import Sequence

from tokenplane_engine.text.tokenizer import Tokenizer


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _holding(text: str) -> str:
    """A regular expression for any text that holds `text`."""
    escaped = re.sub(r"\W", lambda match: f"\\x{ord(match[0]):02x}", text)
    return f"/(?s:.*){escaped}(?s:.*)/"


class Lark:
    """Methods return expressions, and add the rules that those need."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules = ["ANY: /(?s:.*)/"]

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, options: str = "", *, prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def marker(self, marker: str) -> str:
        token = self._token(marker)
        return (quote(marker) if marker else "") if token is None else f"<[{token}]>"

    def optional_token(self, marker: str) -> str:
        """The marker or nothing, if it is a token of this model."""
        return "" if self._token(marker) is None else f"{self.marker(marker)}?"

    def through(self, marker: str, *others: str) -> str:
        """Any text, up to and with the first `marker`. `others` are the markers of the alternatives beside it."""
        if self._token(marker) is None:
            return self.rule(f"{self._without(others)} {quote(marker)}", "[lazy]")
        return f"{self._without([marker, *others])}? {self.marker(marker)}"

    def before(self, marker: str) -> str:
        """Any text without `marker`."""
        return f"{self._without([marker])}?"

    def text_through(self, end: str, shortest: int, longest: int | None) -> str:
        """Text of a limited length that does not hold `end`, and then `end`."""
        length = f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"
        text = self.rule(f"{length} & ~{_holding(end.rstrip())}", prefix="TEXT")
        return self.rule(f"{text} {quote(end)}", "[lazy]")

    def _without(self, markers: Sequence[str]) -> str:
        """Text that spells none of the markers that are tokens. The others need no rule: their lazy `through` wins."""
        spelt = [f"~{_holding(marker)}" for marker in markers if self._token(marker) is not None]
        return self.rule(" & ".join(["ANY", *spelt]), prefix="TEXT") if spelt else "ANY"

    def _token(self, marker: str) -> int | None:
        """llguidance matches no text against a special token, nor against an added one in angle brackets."""
        token = self._tokenizer.added_ids.get(marker)
        return token if token in self._tokenizer.special_ids or marker[:1] + marker[-1:] == "<>" else None
