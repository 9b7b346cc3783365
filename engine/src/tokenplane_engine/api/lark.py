"""Builds a grammar in llguidance's Lark syntax, rule by rule."""

import json
import re

from tokenplane_engine.text.tokenizer import Tokenizer


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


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

    def through(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        if self._token(marker) is None:
            return self.rule(f"ANY {quote(marker)}", "[lazy]")
        return f"{self.before(marker)} {self.marker(marker)}"

    def before(self, marker: str) -> str:
        """Any text without `marker`."""
        if self._token(marker) is None:
            return "ANY"  # Where this stands beside `through`, the lazy rule wins.
        spelt = re.sub(r"\W", lambda match: f"\\x{ord(match[0]):02x}", marker)
        return self.rule(f"ANY & ~/(?s:.*){spelt}(?s:.*)/", prefix="TEXT") + "?"

    def _token(self, marker: str) -> int | None:
        """llguidance matches no text against a special token, nor against an added one in angle brackets."""
        token = self._tokenizer.added_ids.get(marker)
        return token if token in self._tokenizer.special_ids or marker[:1] + marker[-1:] == "<>" else None
