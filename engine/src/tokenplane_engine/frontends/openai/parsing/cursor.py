"""Lets a parser read text that is still being written as if all of it were there.

A parser is a generator. It reads with `yield from cursor.take()` and the like, which pause it until enough text has
come. What it makes of a text therefore cannot depend on how that text was split into pieces.
"""

from array import array
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Parsing: TypeAlias = Generator[None, None, _Result]
"""A parser that is under way. It yields while it waits for text, and returns its result."""
Write: TypeAlias = Callable[[str], None]

_LONGEST_GAP = 32
"""White space is held back while it may lead to a marker. A longer run is text."""


class ParseError(Exception):
    """Reports that the text at the cursor is not what the parser expected."""


class Cursor:
    """Holds the text so far, and a parser's position in it."""

    def __init__(self) -> None:
        self._codes = array("I")  # Unlike a str, it grows without being copied.
        self._has_ended = False
        self.position = 0
        """A parser may set it back, to read the same text in another way."""
        self.is_cut = False
        """Whether the text ended before the model had finished it."""
        self.ran_out = False
        """Whether a parser has looked past the end."""

    def add(self, text: str, *, final: bool) -> None:
        """Append text. `final` says that no more will come."""
        self._codes.extend(map(ord, text))
        self._has_ended = final

    def since(self, start: int) -> str:
        """Return the text from `start` up to the position."""
        return "".join(map(chr, self._codes[start : self.position]))

    def rest(self, start: int) -> str:
        """Return all the text that has come, from `start` on."""
        return "".join(map(chr, self._codes[start:]))

    def peek(self, offset: int = 0) -> Parsing[str]:
        """Return the character that is `offset` ahead, or "" past the end."""
        while self.position + offset >= len(self._codes):
            if self._has_ended:
                self.ran_out = True
                return ""
            yield
        return chr(self._codes[self.position + offset])

    def take(self) -> Parsing[str]:
        """Move past the next character and return it. There must be one."""
        character = yield from self.peek()
        if not character:
            raise ParseError
        self.position += 1
        return character

    def at(self, *options: str) -> Parsing[str]:
        """Return the first of `options` that comes next, or "". It waits only while one of them may yet come."""
        for option in options:
            for offset, wanted in enumerate(option):
                if (yield from self.peek(offset)) != wanted:
                    break
            else:
                if option:
                    return option
        return ""

    def at_end(self) -> Parsing[bool]:
        """Return whether the model ended its text here of its own accord."""
        return not (yield from self.peek()) and not self.is_cut

    def skip(self, *options: str) -> Parsing[str]:
        """Move past the first of `options` that comes next and return it, or return ""."""
        found = yield from self.at(*options)
        self.position += len(found)
        return found

    def expect(self, *options: str) -> Parsing[None]:
        """Move past one of `options`, which must come next."""
        if not (yield from self.skip(*options)):
            raise ParseError

    def take_while(self, is_wanted: Callable[[str], object], limit: float = float("inf")) -> Parsing[str]:
        """Move past at most `limit` wanted characters, and return them."""
        start = self.position
        while self.position - start < limit:
            character = yield from self.peek()
            if not (character and is_wanted(character)):
                break
            self.position += 1
        return self.since(start)

    def skip_ready(self, is_wanted: Callable[[str], object]) -> None:
        """Move past the wanted characters that have come, without waiting for more."""
        while self.position < len(self._codes) and is_wanted(chr(self._codes[self.position])):
            self.position += 1

    def skip_spaces(self) -> Parsing[str]:
        """Move past any white space, and return it."""
        return (yield from self.take_while(str.isspace))

    def skip_gap(self) -> Parsing[str]:
        """Move past the short run of white space that may come before a marker, and return it."""
        return (yield from self.take_while(str.isspace, _LONGEST_GAP))


class PushParser:
    """Runs a parser on text that is pushed to it."""

    def __init__(self, parser: Callable[[Cursor], Parsing[object]]) -> None:
        self._cursor = Cursor()
        self._parser = parser(self._cursor)

    def push(self, text: str, *, final: bool = False) -> None:
        """Add text, and run the parser as far as it can go. Raise whatever the parser raises."""
        self._cursor.add(text, final=final)
        next(self._parser, None)
