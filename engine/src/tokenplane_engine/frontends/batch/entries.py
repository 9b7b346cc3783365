"""Reads each line as a request of OpenAI's batch format. The API validates the request's body later."""

import hashlib
import sqlite3
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import attrs

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.batch.input_file import MAX_LINE_BYTES, InputFile
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.schema import parse_json
from tokenplane_engine.frontends.routes import ROUTES

# For each field of a line: its rule in words, and as a test.
_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "custom_id": ("a string", lambda value: isinstance(value, str)),
    "method": ("POST", lambda value: value == "POST"),
    "url": (f"one of {', '.join(ROUTES)}", lambda value: isinstance(value, str) and value in ROUTES),
    "body": ("an object", lambda value: isinstance(value, dict)),
}


@attrs.frozen(kw_only=True)
class Problem:
    """Says why a line could not be answered."""

    code: str
    message: str
    param: str | None = None


@attrs.frozen(kw_only=True)
class Entry:
    """Holds one line of the input: a request, or else a `problem`."""

    line: int
    size: int = 0
    """The line's length in bytes."""
    custom_id: str | None = None
    url: str = ""
    body: Any = None
    problem: Problem | None = None


def read_entries(file: InputFile) -> Generator[Entry, None, None]:
    """Yield one entry for each line that is not blank."""
    try:
        # With no name, a database is a small cache over a temporary file, so the ids seen take no more memory.
        with closing(sqlite3.connect("", check_same_thread=False)) as seen:
            seen.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for number, data in file.lines():
                entry = _parse(number, data)
                yield entry if entry.problem else _refuse_if_repeated(entry, seen)
    except sqlite3.Error as error:
        raise TokenplaneError(f"cannot keep the custom_ids in a temporary file ({error}): set TMPDIR") from error


def _parse(line: int, data: bytes | None) -> Entry:
    def refuse(code: str, message: str, param: str | None = None, custom_id: object = None) -> Entry:
        problem = Problem(code=code, message=message, param=param)
        known = custom_id if isinstance(custom_id, str) else None
        return Entry(line=line, size=len(data or b""), custom_id=known, problem=problem)

    if data is None:
        return refuse("line_too_long", f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    if data.startswith(b"[") or data == b"{":
        return refuse("invalid_json_line", "each line must hold one JSON object: not an array, and not indented JSON")
    try:
        value = parse_json(data.decode())
    except UnicodeDecodeError as error:
        return refuse("invalid_json_line", f"byte {error.start + 1} is not Unicode text: save the file as UTF-8")
    except ApiError as error:
        return refuse("invalid_json_line", str(error).replace(" at line 1 column ", " at column "))
    if not isinstance(value, dict):
        return refuse("invalid_json_line", f"each line must hold one JSON object, not {data[:40].decode('latin-1')}")
    custom_id = value.get("custom_id")
    for name, (rule, holds) in _FIELDS.items():
        if name not in value:
            return refuse("missing_required_parameter", f"{name} is missing: it must be {rule}", name, custom_id)
        if not holds(value[name]):
            return refuse("invalid_value", f"{name} must be {rule}, not {value[name]!r:.60}", name, custom_id)
    return Entry(line=line, size=len(data), custom_id=custom_id, url=value["url"], body=value["body"])


def _refuse_if_repeated(entry: Entry, seen: sqlite3.Connection) -> Entry:
    digest = hashlib.blake2b(ascii(entry.custom_id).encode(), digest_size=16).digest()
    if seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, entry.line)).rowcount:
        return entry
    (first,) = seen.execute("SELECT line FROM ids WHERE digest = ?", (digest,)).fetchone()
    message = f"custom_id {entry.custom_id!r:.60} is already that of line {first}: each must be unique"
    return attrs.evolve(
        entry, body=None, problem=Problem(code="duplicate_custom_id", message=message, param="custom_id")
    )
