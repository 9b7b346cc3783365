"""JSON on the wire. It is all ASCII, so no character of a user's can end a line or an event."""

import json
from collections.abc import Iterable
from typing import Any

from fastapi import Response

from tokenplane_engine.api.errors import ApiError

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}

LAST_EVENT = b"data: [DONE]\n\n"


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, _HEADERS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status)


def events(chunks: Iterable[Any]) -> bytes:
    return "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks).encode()
