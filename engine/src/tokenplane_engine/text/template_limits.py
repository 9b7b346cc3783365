"""Limits the time and memory that rendering a chat template may take.

Python cannot interrupt a thread, nor one operation on a string. So the sandbox reports each step to a `Budget`, and
asks before an operation whose result can be far larger than its operands.
"""

import re
import sys
import time
import weakref
from collections.abc import ItemsView, KeysView, Mapping, Sequence, Sized, ValuesView
from typing import Any

from tokenplane import InvalidInputError
from tokenplane_engine.text.template_text import TemplateText

MAX_SECONDS = 3
"""The processor time for one conversation."""
MAX_CHARACTERS = 1 << 24
"""The length of any one string, including the result."""
MAX_ITEMS = 1 << 20
"""The length of any one list."""
MAX_BYTES = 128 << 20
"""The total size of all the strings and lists that the template makes."""
MAX_INTEGER_BITS = 4096

_SMALL_BYTES = 256
_SECONDS_BETWEEN_PAUSES = 0.001
_CONTAINERS = (list, tuple, dict, set, KeysView, ValuesView, ItemsView)
_TAKE_A_COUNT = {"batch", "center", "ljust", "rjust", "slice", "to_bytes", "zfill"}
_WIDTH = re.compile(r"[:%][^%{}]{0,8}?(\d{3,})")
"""A large width or precision in a format string."""
_WIDTH_FROM_ARGUMENT = re.compile(r"%[^%a-z]{0,8}\*|:[^{}]{0,8}\{")


class TemplateLimitError(InvalidInputError):
    """Reports that a template went past one of its limits."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"the chat template went past its limit of {limit}: shorten the request, or fix the template")


class Budget:
    """Counts the time and memory that one conversation has spent. It belongs to the thread that made it."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._next_pause = time.monotonic() + _SECONDS_BETWEEN_PAUSES
        self._bytes = 0

    def step(self) -> None:
        """Count a step against the time limit, and now and then let other threads run."""
        if time.monotonic() < self._next_pause:
            return
        if time.thread_time() > self._deadline:
            raise TemplateLimitError(f"{MAX_SECONDS} seconds")
        time.sleep(0)  # The engine's thread would otherwise wait 5 ms for the GIL after each kernel.
        self._next_pause = time.monotonic() + _SECONDS_BETWEEN_PAUSES

    def keep(self, value: Any) -> Any:
        """Count a new value against the limits on size, and return it."""
        self.step()
        if isinstance(value, int):
            _require_bits(value.bit_length())
        size = sys.getsizeof(value)
        if size <= _SMALL_BYTES:
            return value
        if isinstance(value, str | bytes):
            require_characters(len(value))
        elif isinstance(value, Sized):
            require_items(len(value))
        if isinstance(value, TemplateText):  # Templates build long texts by adding to them, and drop the old ones.
            size += len(value)
            weakref.finalize(value, self._release, size)
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise TemplateLimitError(f"{MAX_BYTES >> 20} MiB of memory")
        return value

    def measure(self, value: Any, indent: int = 0) -> int:
        """Estimate the length of `value` as text, and refuse it if too long. A part counts each time it occurs."""
        total = 0
        pending = [(value, 0)]
        while pending:
            item, depth = pending.pop()
            if type(item).__name__ == "Namespace":  # Jinja's, which prints as the dict that it hides.
                item = item._Namespace__attrs
            total += 1 + depth * indent
            if isinstance(item, str | bytes):
                total += len(item)
            elif isinstance(item, int):
                total += item.bit_length() // 3
            elif isinstance(item, _CONTAINERS):
                self.step()
                parts = [*item, *item.values()] if isinstance(item, dict) else item
                pending += [(part, depth + 1) for part in parts]
            require_characters(total + len(pending))
        return total

    def check_operator(self, operator: str, left: Any, right: Any) -> None:
        """Refuse `left operator right` if the result would be too large."""
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**" and abs(left) > 1:
                _require_bits((left.bit_length() - 1) * right)
        elif operator == "*":
            repeated, count = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(repeated, Sized) and isinstance(count, int):
                if not isinstance(repeated, str):
                    require_items(len(repeated) * count)
                require_characters((self.measure(repeated) - 1) * count)
        elif operator == "%" and isinstance(left, str | bytes):
            self.check_call("format", left, right if isinstance(right, tuple) else [right], {})

    def check_call(self, name: str, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Refuse the filter or method `name` if its result would be too large."""
        operands = [*args, *kwargs.values()]
        count = max((abs(operand) for operand in operands if isinstance(operand, int)), default=0)
        if name in _TAKE_A_COUNT:
            require_items(count)
        elif name == "round":
            _require_bits(count)
        elif name == "tojson":
            self.measure(subject, indent=max(count, self.measure(operands)))
        elif name == "join":
            parts = args[0] if args else ()
            separator = subject if args else ""
            require_characters(self.measure(parts) + len(parts) * self.measure(separator))
        elif isinstance(subject, str | bytes):
            text = subject if isinstance(subject, str) else subject.decode("latin-1")
            self._check_text_operation(name, text, operands, count)

    def _check_text_operation(self, name: str, text: str, operands: list[Any], count: int) -> None:
        if name in ("format", "format_map"):
            longest = max(map(self.measure, operands), default=0)
            fields = text.count("{") + text.count("%")
            require_characters(fields * (longest + _largest_width(text, operands)))
        elif name == "replace" and len(operands) > 1:
            old = operands[0]
            matches = text.count(old) if isinstance(old, str) else len(text)
            require_items(matches)
            require_characters(len(text) + matches * self.measure(operands[1]))
        elif name in ("indent", "expandtabs"):
            places = text.count("\n") + text.count("\t") + 1
            require_characters(len(text) + places * max(count, self.measure(operands)))
        elif name in ("translate", "wordwrap", "urlize"):
            require_characters(len(text) * self.measure(operands))
        elif name in ("split", "rsplit", "splitlines") and len(text) > MAX_ITEMS:
            has_separator = operands and isinstance(operands[0], str)
            separators = operands[:1] if has_separator else filter(str.isspace, set(text))
            require_items(sum(map(text.count, separators)))

    def _release(self, size: int) -> None:
        self._bytes -= size


def _largest_width(format_string: str, operands: list[Any]) -> int:
    """Return the most that a field of a format string can be padded to."""
    widths = _WIDTH.findall(format_string)
    if _WIDTH_FROM_ARGUMENT.search(format_string):
        for operand in operands:
            values = operand.values() if isinstance(operand, dict) else [operand]
            widths += [str(value).lstrip("-") for value in values if isinstance(value, int | str)]
    return max((int(width.lstrip("0")[:12] or 0) for width in widths if width.isdecimal()), default=0)


def require_characters(count: int) -> None:
    """Refuse a string of `count` characters if that is past the limit."""
    if count > MAX_CHARACTERS:
        raise TemplateLimitError(f"{MAX_CHARACTERS:,} characters")


def require_items(count: int) -> None:
    """Refuse a list of `count` items if that is past the limit."""
    if count > MAX_ITEMS:
        raise TemplateLimitError(f"{MAX_ITEMS:,} items")


def _require_bits(count: int) -> None:
    if count > MAX_INTEGER_BITS:
        raise TemplateLimitError(f"{MAX_INTEGER_BITS:,} bits in a number")
