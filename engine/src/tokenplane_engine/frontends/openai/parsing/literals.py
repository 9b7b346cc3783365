"""Rewrites a value as strict JSON while a model writes it as JSON or as a Python literal.

It forgives single quotes, keys without quotes, trailing commas, True, False and None, raw line breaks in strings, and
backslashes that start no escape. It never guesses at a value: what has two readings raises `ParseError`.
"""

import json
import re
import string
import sys

from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, ParseError, Parsing, PushParser, Write

QUOTES = ('"', "'")
LONGEST_NAME = 256
_DEEPEST = 200
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONTROL_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_HEX_DIGITS = {'"': {"u": 4}, "'": {"u": 4, "x": 2, "U": 8}}
"""How many digits follow each letter, in JSON's strings and in Python's."""
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def escape(text: str) -> str:
    """Return `text` as it stands inside a JSON string. Half a surrogate pair stays an escape."""
    return _ENCODER.encode(text)[1:-1].encode(errors="backslashreplace").decode()


def is_name_character(character: str) -> bool:
    """Return whether `character` may be part of a function's name."""
    return _is_word_character(character) or character == ":"


def _is_word_character(character: str) -> bool:
    return character.isalnum() or character in "_-+."


def is_json(text: str) -> bool:
    """Return whether `text` is strict JSON already."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def as_json(text: str) -> str | None:
    """Return the one value that `text` holds as strict JSON, or None if it holds none."""
    written: list[str] = []
    try:
        PushParser(lambda cursor: LiteralReader(cursor).copy_all(written.append)).push(text, final=True)
    except ParseError:
        return None
    return "".join(written)


class LiteralReader:
    """Reads values at a cursor. The `copy_` methods pass them to `write` as strict JSON, as they are read."""

    string_starts: tuple[str, ...] = QUOTES

    def __init__(self, cursor: Cursor, closer: str = "") -> None:
        """`closer` is the marker that ends a call. It also closes the brackets that are still open."""
        self._cursor = cursor
        self._closer = closer

    def copy_all(self, write: Write) -> Parsing[None]:
        """Copy a value that is the whole text."""
        yield from self.copy_value(write)
        yield from self._cursor.skip_spaces()
        if not (yield from self._cursor.at_end()):
            raise ParseError

    def copy_value(self, write: Write, depth: int = 0) -> Parsing[None]:
        """Copy a value of any type."""
        yield from self._cursor.skip_spaces()
        first = yield from self._cursor.peek()
        if depth > _DEEPEST:
            raise ParseError
        if first == "{":
            yield from self.copy_object(write, depth)
        elif first in ("[", "("):
            yield from self._copy_array(write, depth)
        elif (yield from self._cursor.at(*self.string_starts)):
            write('"')
            yield from self.read_string(lambda text: write(escape(text)))
            write('"')
        else:
            write((yield from self._scalar()))

    def copy_object(self, write: Write, depth: int = 0) -> Parsing[None]:
        """Copy `{key: value}` or `(key=value)`. Nothing is written until the first key has been read."""
        end = "}" if (yield from self._cursor.take()) == "{" else ")"
        separator = "{"
        while not (yield from self._skip_end(end)):
            key = yield from self.read_key()
            write(f'{separator}"{escape(key)}": ')
            separator = ", "
            yield from self.copy_value(write, depth + 1)
            if (yield from self._ends_after_item(end)):
                break
        write("{}" if separator == "{" else "}")

    def read_key(self) -> Parsing[str]:
        """Read a key, with the colon and the white space that follow it."""
        if (yield from self._cursor.at(*self.string_starts)):
            characters: list[str] = []
            yield from self.read_string(characters.append)
            key = "".join(characters)
        else:
            key = yield from self._read_bare_key()
            if not key:
                raise ParseError
        yield from self._cursor.skip_spaces()
        yield from self._cursor.expect(":", "=")
        yield from self._cursor.skip_spaces()
        return key

    def read_string(self, write: Write) -> Parsing[None]:
        r"""Write the characters of a string.

        In "\d+" the backslash is text. In "C:\data\new" that leaves open whether \n is a line break, so it is refused.
        """
        quote = yield from self._cursor.take()
        has_bare_backslash = False
        has_control_escape = False
        while True:
            character = yield from self._cursor.take()
            if character == quote:
                return
            if character != "\\":
                write(character)
                continue
            text = yield from self._escaped(quote)
            has_bare_backslash |= text is None
            has_control_escape |= text in _CONTROL_ESCAPES.values()
            if has_bare_backslash and has_control_escape:
                raise ParseError
            write(text or "\\")

    def _read_bare_key(self) -> Parsing[str]:
        return (yield from self._cursor.take_while(_is_word_character, LONGEST_NAME))

    def _escaped(self, quote: str) -> Parsing[str | None]:
        """Read what follows a backslash. Return None, and read nothing, if it is no escape."""
        letter = yield from self._cursor.skip(*QUOTES, "\\", "/", *_CONTROL_ESCAPES)
        if letter:
            return _CONTROL_ESCAPES.get(letter, letter)
        code = yield from self._code_point(quote)
        if code is None:
            return None
        start = self._cursor.position
        if 0xD800 <= code < 0xDC00 and (yield from self._cursor.skip("\\")):
            low = yield from self._code_point(quote)
            if low is not None and 0xDC00 <= low < 0xE000:
                return (chr(code) + chr(low)).encode("utf-16", "surrogatepass").decode("utf-16")
            self._cursor.position = start
        return chr(code)

    def _code_point(self, quote: str) -> Parsing[int | None]:
        start = self._cursor.position
        length = _HEX_DIGITS[quote].get((yield from self._cursor.take()), 0)
        digits = yield from self._cursor.take_while(string.hexdigits.__contains__, length)
        if digits and len(digits) == length and int(digits, 16) <= sys.maxunicode:
            return int(digits, 16)
        if not (yield from self._cursor.peek()):
            raise ParseError
        self._cursor.position = start
        return None

    def _copy_array(self, write: Write, depth: int) -> Parsing[None]:
        end = "]" if (yield from self._cursor.take()) == "[" else ")"
        write("[")
        separator = ""
        while not (yield from self._skip_end(end)):
            write(separator)
            yield from self.copy_value(write, depth + 1)
            if (yield from self._ends_after_item(end)):
                if end == ")" and not separator:
                    raise ParseError  # In Python, (1) is a number and no tuple.
                break
            separator = ", "
        write("]")

    def _skip_end(self, end: str) -> Parsing[bool]:
        yield from self._cursor.skip_spaces()
        return bool((yield from self._cursor.skip(end)))

    def _ends_after_item(self, end: str) -> Parsing[bool]:
        """Read the bracket or the comma that must follow an item."""
        if (yield from self._skip_end(end)) or (yield from self._cursor.at(self._closer)):
            return True
        yield from self._cursor.expect(",")
        return False

    def _scalar(self) -> Parsing[str]:
        start = self._cursor.position
        word = yield from self._cursor.take_while(_is_word_character)
        if word in _CONSTANTS or _NUMBER.fullmatch(word):
            return _CONSTANTS.get(word, word)
        self._cursor.position = start
        raise ParseError
