"""Encodes responses as JSON. It is all ASCII, so no character of a user's can end a line or an event."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastapi import Response

from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.routes import error_body

CLIENT_GONE = 499
"""The status that stands for a client that left, as in nginx's logs."""
LAST_EVENT = b"data: [DONE]\n\n"

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_SLICE_BYTES = 128 << 10
_ITEMS_AT_ONCE = 64
"""The encoder holds the GIL until it returns, so it gets a long list a few items at a time."""


class Slice(NamedTuple):
    """Holds as much of a response as one write sends."""

    data: bytes
    is_last: bool


def json_response(body: Any, status: int = 200) -> Response:
    """Return a whole response, with the headers that its status calls for."""
    return Response(_encode(body), status, _HEADERS.get(status), "application/json")


def error_response(path: str, error: ApiError) -> Response:
    """Return the response that reports `error`, in the format of the API that `path` belongs to."""
    return json_response(error_body(path, error), error.status)


def client_gone() -> ApiError:
    """Return the error that ends a request whose client has disconnected."""
    return ApiError(CLIENT_GONE, "the client has gone", code="client_gone")


def json_text(value: Any) -> Iterator[str]:
    """Yield a value as JSON, in short parts. An iterator is written as a list, as its items come."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            separator = "," if index else "{"
            yield f"{separator}{_encode(key)}:"
            yield from json_text(item)
        yield "}"
    elif isinstance(value, Iterator) or (isinstance(value, list) and len(value) == 1):  # A chunk has one choice.
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_text(item)
        yield "]"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield "," if start else "["
            yield _encode(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield _encode(value)


def events(chunks: Iterable[Any], *, named: bool) -> Iterator[str]:
    """Yield chunks as server-sent events, in short parts. If they are `named`, the name is each chunk's `type`."""
    for chunk in chunks:
        if named:
            yield f"event: {chunk['type']}\n"
        yield "data: "
        yield from json_text(chunk)
        yield "\n\n"


def next_slice(text: Iterator[str]) -> Slice:
    """Take as much of a text as one write should send."""
    parts = []
    size = 0
    for part in text:
        parts.append(part)
        size += len(part)
        if size >= _SLICE_BYTES:
            return Slice("".join(parts).encode(), is_last=False)
    return Slice("".join(parts).encode(), is_last=True)
