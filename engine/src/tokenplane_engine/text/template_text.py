"""Provides strings that know which of their characters a chat template wrote.

A template mixes its own text with a request's, and only its own may become control tokens. So its string literals are
`TemplateText`, and the operations on them keep track of each character. Any plain `str` counts as a request's, so an
operation that is not tracked can never let a control token through.
"""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from markupsafe import Markup, escape

_REQUEST_RUN = re.compile(b"\0+")
_WORD = re.compile(r"\S+")
_CHUNK = 4096
_RUN = re.compile(b"\0+|\1+")
_BLANK = "?"


class TemplateText(str):
    """Records which of its characters the template wrote. To a template, it is a `str` in every respect."""

    _origin = b""
    """A byte for each character: 1 if the template wrote it, and 0 if not. Empty stands for zeros."""

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        # Jinja's `Markup` has a rule of its own for `+`.
        return concatenate([self, other]) if type(other) in (str, TemplateText) else NotImplemented

    def __radd__(self, other: str) -> str:
        return concatenate([other, self]) if type(other) is str else NotImplemented

    def __mul__(self, count: SupportsIndex) -> str:
        return _tracked(super().__mul__(count), origin(self) * count)

    __rmul__ = __mul__

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = super().__getitem__(key)
        return _tracked(text, origin(self)[key] if isinstance(key, slice) else bytes([origin(self)[key]]))

    # Each method below does what that of `str` does, and keeps the origin of every character.

    def lstrip(self, chars: str | None = None, /) -> str:
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> str:
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> str:
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> str:
        return self[len(self) - len(super().removeprefix(prefix)) :]

    def removesuffix(self, suffix: str, /) -> str:
        return self[: len(super().removesuffix(suffix))]

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(super().rsplit(sep, maxsplit), sep)

    def splitlines(self, keepends: bool = False) -> list[str]:
        return self._locate(super().splitlines(keepends))

    def partition(self, sep: str, /) -> Any:
        return tuple(self._locate(super().partition(sep)))

    def rpartition(self, sep: str, /) -> Any:
        return tuple(self._locate(super().rpartition(sep)))

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> str:
        if not old:
            return super().replace(old, new, count)
        return concatenate(self.split(old, count), new)

    def join(self, pieces: Iterable[str], /) -> str:
        return concatenate(pieces, self)

    def _locate(self, pieces: Iterable[str], separator: str | None = None) -> list[str]:
        """Return the pieces of this text, which are in order, each with its origin attached."""
        located = []
        start = 0
        whole_origin = origin(self)
        for piece in pieces:
            start = self.index(piece, start)
            its_origin = whole_origin[start : start + len(piece)]
            located.append(_tracked(piece, its_origin) if 1 in its_origin else piece)
            start += len(piece) + len(separator or "")
        return located


class _TrackedMarkup(Markup):
    """Tracks the result of the filter `safe`. As in transformers, a string that is added to it is escaped as HTML."""

    _origin = b""

    def __str__(self) -> str:
        return _tracked(plain(self), origin(self))


def from_template(text: str) -> TemplateText:
    """Return `text`, marked as the template's own."""
    return _tracked(text, b"\1" * len(text))


def origin(text: str) -> bytes:
    """Return a byte for each character: 1 if the template wrote it, and 0 if a request did."""
    return getattr(text, "_origin", b"") or bytes(len(text))


def has_only_template_text(value: Any) -> bool:
    """Return whether `value` is a number, a text that the template wrote, or a list or dict of these."""
    if isinstance(value, dict):
        return all(map(has_only_template_text, value.items()))
    if isinstance(value, list | tuple):
        return all(map(has_only_template_text, value))
    if isinstance(value, str):
        return 0 not in origin(value)
    return isinstance(value, int)


def plain(text: str) -> str:
    """Return `text` as an ordinary `str`, which tracks nothing."""
    return str.__str__(text)


def concatenate(pieces: Iterable[str], separator: str = "") -> TemplateText:
    """Join strings, keeping the origin of each character."""
    listed = list(pieces)
    return _tracked(str.join(separator, listed), origin(separator).join(map(origin, listed)))


def add_markup(left: str, right: str) -> str:
    """Return `left + right` with its origin, where one of them is `Markup`."""
    result = _TrackedMarkup(left + right)
    result._origin = _origin_once_escaped(left) + _origin_once_escaped(right)
    return result


def _origin_once_escaped(text: str) -> bytes:
    if isinstance(text, Markup):
        return origin(text)
    runs = _RUN.finditer(origin(text))
    return b"".join(run.group()[:1] * len(escape(text[run.start() : run.end()])) for run in runs)


def track(operation: Callable[..., Any], *operands: Any) -> Any:
    """Apply any other operation, such as `format` or `upper`, and find the template's characters in its result.

    The operation runs a second time, with the request's characters blanked out. What it gives both times is the
    template's.
    """
    result = operation(*operands)
    if not isinstance(result, str):
        return result
    try:
        blanked = operation(*map(_blank, operands))
    except Exception:  # It depends on the request's characters in some other way.
        return result
    if not isinstance(blanked, str) or len(blanked) != len(result):
        return result
    tracked = _TrackedMarkup(result) if isinstance(result, Markup) else TemplateText(result)
    tracked._origin = _where_equal(plain(result), plain(blanked))
    return tracked


def _where_equal(first: str, second: str) -> bytes:
    """Return a byte for each character: 1 where the texts agree. It works in chunks, so other threads can run."""
    chunks = [slice(start, start + _CHUNK) for start in range(0, len(first), _CHUNK)]
    return b"".join(bytes(map(operator.eq, first[chunk], second[chunk])) for chunk in chunks)


def _blank(value: Any) -> Any:
    """Return `value` with each character that a request wrote replaced by `_BLANK`, except for white space."""
    if isinstance(value, dict):
        # A key that is a name stays, so that `'%(role)s' % message` finds it. Printed, it is between quotes.
        return {key if str(key).isidentifier() else _blank(key): _blank(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_blank, value))
    if not isinstance(value, str):
        if not isinstance(value, int | float | None):
            raise TypeError("this value may hold a request's text")
        return value
    text = plain(value)
    pieces = []
    done = 0
    for run in _REQUEST_RUN.finditer(origin(value)):
        blanked = _WORD.sub(lambda word: _BLANK * len(word.group()), text[run.start() : run.end()])
        pieces += [text[done : run.start()], blanked]
        done = run.end()
    return "".join([*pieces, text[done:]])


def _tracked(text: str, its_origin: bytes) -> TemplateText:
    result = TemplateText(text)
    result._origin = its_origin
    return result
