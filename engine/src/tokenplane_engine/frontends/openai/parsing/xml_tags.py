"""Reads the tags of a call in XML, as models spell and misspell them."""

import re
from collections.abc import Container

from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, Parsing
from tokenplane_engine.frontends.openai.parsing.literals import LONGEST_NAME

FUNCTION_TAGS = ("<function=", "<function name=")
PARAMETER_TAGS = ("<parameter=", "<parameter name=", "<parameter =", "< parameter=", "< parameter =")
FUNCTION_CLOSER = "</function>"
PARAMETER_CLOSER = "</parameter>"

_LONGEST_REMARK = 256
_KEY_BEFORE_VALUE = re.compile(r"([\w.-]+)(?:=|: ?)")


def read_function_tag(cursor: Cursor) -> Parsing[str | None]:
    """Return the name in the tag that comes next, or None if there is no such tag."""
    inside = yield from _read_inside(cursor, FUNCTION_TAGS)
    if inside is None:
        return None
    yield from cursor.skip(">")
    return _unquote(inside.removesuffix("/"))


def read_parameter_tag(cursor: Cursor, declared: Container[str]) -> Parsing[str | None]:
    """Return the key in the tag that comes next: None if there is no such tag, and "" if its key cannot be told."""
    inside = yield from _read_inside(cursor, PARAMETER_TAGS)
    if inside is None:
        return None
    is_closed = yield from cursor.skip(">")
    key = _unquote(inside)
    if key in declared:
        return key
    joined = _KEY_BEFORE_VALUE.match(inside)  # As in <parameter=count=3</parameter>.
    if joined and joined[1] in declared:
        if is_closed:  # The ">" may or may not be part of the value.
            return ""
        cursor.position -= len(inside) - joined.end()
        return joined[1]
    return key if is_closed or key.isidentifier() else ""


def read_closing_tag(cursor: Cursor) -> Parsing[str]:
    """Return the name in the closing tag that comes next, or "". The tag may have spaces, or lack its ">"."""
    if not (yield from cursor.skip("</ ", "</", "< /")):
        return ""
    name = yield from read_tag_name(cursor)
    yield from cursor.skip(">", " >", "/>")
    return name


def read_tag_name(cursor: Cursor) -> Parsing[str]:
    """Read the characters that can be a tag's name."""
    return (yield from cursor.take_while(lambda character: character.isalnum() or character in "_-.", LONGEST_NAME))


def skip_remark(cursor: Cursor) -> Parsing[bool]:
    """Skip a few words that stand before a parameter's tag. If no such tag follows, skip nothing."""
    start = cursor.position
    yield from cursor.take_while(lambda character: character != "<", _LONGEST_REMARK)
    if (yield from cursor.at(*PARAMETER_TAGS)):
        return True
    cursor.position = start
    return False


def _read_inside(cursor: Cursor, tags: tuple[str, ...]) -> Parsing[str | None]:
    if not (yield from cursor.skip(*tags)):
        return None
    inside = yield from cursor.take_while(lambda character: character not in "<>\n", LONGEST_NAME)
    return inside if (yield from cursor.peek()) else None


def _unquote(name: str) -> str:
    return name.strip().strip("\"'")
