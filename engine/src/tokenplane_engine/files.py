"""Reads a model folder's text files as people save them: any Unicode encoding, a BOM, any line ends."""

import json
import re
from pathlib import Path
from typing import Any, Protocol

import msgspec

from tokenplane import InvalidInputError

MAX_TEXT_BYTES = 256 << 20
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class File(Protocol):
    """A `Path`, or a file that exists only in memory. Errors call it by its `str`."""

    def exists(self) -> bool: ...

    def read_bytes(self) -> bytes: ...


class Folder(Protocol):
    """Gives a model's configuration, tokenizer and templates by their usual names: a `Path`, or a GGUF file."""

    def __truediv__(self, name: str, /) -> File: ...

    def __fspath__(self) -> str: ...


def read_text(path: File) -> str:
    """Return a file's text, in whichever Unicode encoding it has."""
    try:
        if isinstance(path, Path) and path.stat().st_size > MAX_TEXT_BYTES:
            raise InvalidInputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not Unicode text ({error}): save it as UTF-8") from error


def read_json(path: File, *, optional: bool = False) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if the file is `optional` and absent."""
    if optional and not path.exists():
        return {}
    value = read_json_value(path)
    if not isinstance(value, dict):
        raise InvalidInputError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_json_value(path: File) -> Any:
    """Return whatever a JSON file holds."""
    text = read_text(path)
    try:
        value = json.loads(text)
        if _SURROGATE.search(text):  # Half of a pair is valid JSON, but no text that a library takes.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from error
    return value


def check_type(name: str, value: Any, expected: Any) -> Any:
    """Return a JSON value as the msgspec type `expected`, or raise an error that has its name and the value."""
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{name} cannot be {value!r:.100}: {error}") from None


def whole_numbers(value: Any) -> Any:
    """Turn a number such as 8.0, as some tools write an integer, into that integer. Do so in a flat list too."""
    if isinstance(value, list):
        return [item if isinstance(item, list) else whole_numbers(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
