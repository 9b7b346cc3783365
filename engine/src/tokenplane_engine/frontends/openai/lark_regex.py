"""Rewrites a Lark grammar that has no recursion as one regular expression.

A custom tool's input is a JSON string to the model. A `pattern` can constrain such a string, and a grammar cannot.
"""

import json
import re
from collections import deque

from tokenplane import InvalidInputError, checks

MAX_LENGTH = 32768
"""The limit on the characters of a grammar, and of its regular expression."""
_MAX_DEPTH = 64
_COMMON = {"LF": r"\n", "CR": r"\r", "NEWLINE": r"(?:\r?\n)+", "DIGIT": "[0-9]", "INT": "[0-9]+", "LETTER": "[a-zA-Z]"}
"""The terminals that a grammar may import from `common`."""
_TOKEN = re.compile(
    r"""
    (?P<skipped>[ \t\r]+ | (?://|\#)[^\n]* | ->[ \t]*\w+)
    | "(?:[^"\\\n]|\\.)*" | /(?:[^/\\\n]|\\.)+/[is]* | %?[\w.]+ | \{[0-9]+(?:,[0-9]*)?\} | .
    """,
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]"}


def lark_regex(grammar: str) -> str:
    """Return a regular expression for the texts of `grammar`, or raise `InvalidInputError`."""
    checks.require(len(grammar) <= MAX_LENGTH, f"it has over {MAX_LENGTH:,} characters")
    return _Rules(grammar).expand("start", ())


class _Rules:
    """Holds the tokens of each rule and terminal, and expands them on demand."""

    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._expanded: dict[str, str] = {}
        lines: list[list[str]] = [[]]
        for match in _TOKEN.finditer(grammar):
            if match[0] == "\n":
                lines.append([])
            elif not match["skipped"]:
                lines[-1].append(match[0])
        body: list[str] = []
        for line in filter(None, lines):
            head = line[1:] if line[0] in ("?", "!") else line
            imported = line[-1].removeprefix("common.")
            if line[0] == "|":
                body += line
            elif head[1:2] == [":"]:
                body = self._bodies[head[0]] = head[2:]
            elif line == ["%import", f"common.{imported}"] and imported in _COMMON:
                self._expanded[imported] = f"(?:{_COMMON[imported]})"
            else:
                raise InvalidInputError(f"the line {' '.join(line)!r:.60} is not supported")

    def expand(self, name: str, outer: tuple[str, ...]) -> str:
        """Return the expression for one rule. `outer` has the rules and the brackets that it stands in."""
        if name not in self._expanded:
            checks.require(name in self._bodies, f"{name!r:.60} is not defined, or not supported")
            checks.require(name not in outer, f"the rule {name:.60} is recursive")
            self._expanded[name] = self._group(deque([*self._bodies[name], "\n"]), "\n", (*outer, name))
        return self._expanded[name]

    def _group(self, tokens: deque[str], closer: str, outer: tuple[str, ...]) -> str:
        """Read alternatives, up to and including `closer`."""
        checks.require(len(outer) <= _MAX_DEPTH, "it is nested too deeply")
        parts: list[str] = []
        length = 0
        while (token := tokens.popleft()) != closer:
            checks.require(token != "\n", "a bracket is not closed")
            if token == "|":
                part = token
            else:
                part = self._atom(token, tokens, outer)
                if tokens[0] in ("?", "*", "+") or re.fullmatch(r"\{.+\}", tokens[0]):
                    part += tokens.popleft()
            parts.append(part)
            length += len(part)
            checks.require(length <= MAX_LENGTH, f"its rules expand to over {MAX_LENGTH:,} characters")
        return f"(?:{''.join(parts)})"

    def _atom(self, token: str, tokens: deque[str], outer: tuple[str, ...]) -> str:
        if token in _CLOSERS:
            group = self._group(tokens, _CLOSERS[token], (*outer, token))
            return group if token == "(" else f"(?:{group}?)"
        if len(token) > 1 and token.startswith('"'):
            return f"(?:{_literal(token)})"
        if len(token) > 1 and token.startswith("/"):
            pattern, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{pattern})"
        return self.expand(token, outer)


def _literal(quoted: str) -> str:
    try:
        text: str = json.loads(quoted, strict=False)
        text.encode()  # It refuses half of a surrogate pair.
    except ValueError:
        raise InvalidInputError(f"the string {quoted:.60} has an escape that is not supported") from None
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda match: rf"\x{ord(match[0]):02x}", text)
