"""Builds a grammar in llguidance's Lark syntax, rule by rule."""

import json
import re
from collections.abc import Sequence

from tokenplane import checks
from tokenplane_engine.params import MAX_GRAMMAR_LENGTH
from tokenplane_engine.text.tokenizer import Tokenizer


def quote(text: str) -> str:
    """Return `text` as a string literal of the grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def leading_tag(marker: str) -> str:
    """Return the part of a marker that may be a token: `<|channel>` of `<|channel>thought`, and all of most."""
    tag, bracket, _ = marker.partition(">")
    return tag + bracket


def _containing(text: str) -> str:
    """Return a regular expression for any text that contains `text`."""
    return f"/(?s:.*){_escaped(text)}(?s:.*)/"


def _escaped(text: str) -> str:
    return re.sub(r"\W", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


class LarkGrammar:
    """Collects the rules of one grammar. Its methods return expressions, and add the rules that those need.

    A marker is a string such as `<tool_call>`, which may or may not be one token of the model.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules = ["ANY: /(?s:.*)/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self._length = 0

    def text(self, start: str) -> str:
        """Return the whole grammar, with the expression `start` as its start rule."""
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, options: str = "", *, prefix: str = "rule") -> str:
        """Add a rule unless it is there, and return its name. A `prefix` in capitals makes it a terminal."""
        key = (prefix, options, expression)
        if key not in self._names:
            self._length += len(expression)
            checks.require(self._length <= MAX_GRAMMAR_LENGTH, "the request's schemas are too large to enforce")
            self._names[key] = f"{prefix}_{len(self._rules)}"
            self._rules.append(f"{self._names[key]}{options}: {expression}")
        return self._names[key]

    def marker(self, marker: str) -> str:
        """Match a marker: as a token if it is one, and otherwise as text."""
        token = self._marker_token(marker)
        if token is not None:
            return f"<[{token}]>"
        tag = leading_tag(marker)
        if tag != marker and self._marker_token(tag) is not None:
            return f"{self.marker(tag)} {quote(marker.removeprefix(tag))}"
        return quote(marker) if marker else ""

    def optional_token(self, marker: str) -> str:
        """Match the marker or nothing. If the marker is not a token of this model, match only nothing."""
        return "" if self._marker_token(marker) is None else f"{self.marker(marker)}?"

    def through(self, marker: str, *others: str) -> str:
        """Match any text, up to and including the first `marker`. `others` are the markers of rival alternatives."""
        if self._marker_token(marker) is None:
            return self.rule(f"{self._without(others)} {quote(marker)}", "[lazy]")
        return f"{self._without([marker, *others])}? {self.marker(marker)}"

    def before(self, marker: str) -> str:
        """Match any text that does not contain `marker`."""
        return f"{self._without([marker])}?"

    def not_starting_with(self, starts: Sequence[str]) -> str:
        """Match any text that does not begin with one of `starts`, even after white space."""
        started = rf"/\s*({'|'.join(map(_escaped, starts))})(?s:.*)/"
        return self.rule(f"ANY & ~{started}", prefix="TEXT") + "?"

    def literal_through(self, text: str, end: str) -> str:
        """Match `text`, followed by the marker `end`."""
        if self._marker_token(end) is None:
            return quote(text + end)
        return f"{quote(text) if text else ''} {self.marker(end)}"

    def text_through(self, end: str, shortest: int, longest: int | None) -> str:
        """Match text of a limited length that does not contain `end`, followed by `end`."""
        upper = "" if longest is None else longest
        length = f"/(?s:.{{{shortest},{upper}}})/"
        text = self.rule(f"{length} & ~{_containing(end.rstrip())}", prefix="TEXT")
        if self._marker_token(end) is None:
            return self.rule(f"{text} {quote(end)}", "[lazy]")
        return f"{text}{'' if shortest else '?'} {self.marker(end)}"

    def _without(self, markers: Sequence[str]) -> str:
        """Match text that spells none of the markers that are tokens. For the others, their lazy `through` wins."""
        spelt = [f"~{_containing(marker)}" for marker in markers if self._marker_token(marker) is not None]
        return self.rule(" & ".join(["ANY", *spelt]), prefix="TEXT") if spelt else "ANY"

    def _marker_token(self, marker: str) -> int | None:
        """Return a marker's token if the grammar must name it by id, and None if it can be matched as text.

        llguidance matches no text against a special token, nor against an added one in angle brackets.
        """
        token = self._tokenizer.added_ids.get(marker)
        is_bracketed = marker.startswith("<") and marker.endswith(">")
        return token if token in self._tokenizer.special_ids or is_bracketed else None
