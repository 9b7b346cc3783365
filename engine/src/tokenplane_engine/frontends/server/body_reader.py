"""Reads requests' bodies, within limits on their size, their time and their total."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive, Scope

from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.responses import client_gone
from tokenplane_engine.frontends.server.thread_pools import LARGE_BODY_BYTES

_MAX_FULL_BODIES = 64
"""The bodies that are not yet parsed may total this many times the limit for one. Small bodies are always read."""
_PICTURE_START = re.compile(rb';base64,|"data"\s{0,16}:\s{0,16}"')
"""What comes before a picture's base64, in a `data:` URL or in Anthropic's API. The string's end follows it."""


class BodyReader:
    """Reads the bodies of all the requests, and counts the bytes of those that are not yet parsed.

    Pictures have a limit of their own, since a long string is quick to parse and as much other JSON is not.
    """

    def __init__(self, config: ServerConfig, *, takes_pictures: bool = False) -> None:
        self._text_limit = config.max_body_bytes
        self._picture_limit = config.max_picture_bytes if takes_pictures else 0
        self._limit = self._text_limit + self._picture_limit
        self._total_limit = _MAX_FULL_BODIES * self._text_limit + self._picture_limit
        self._seconds = config.client_timeout
        self._unparsed_bytes = 0

    @contextmanager
    def parsing(self, data: bytes) -> Iterator[None]:
        """Count a body that has arrived, while it waits for a thread and is parsed."""
        self._unparsed_bytes += len(data)
        try:
            yield
        finally:
            self._unparsed_bytes -= len(data)

    def check_text(self, data: bytes) -> None:
        """Refuse a body that is over the limit without its pictures. It takes time, so call it on a thread."""
        position = 0
        room = self._text_limit
        while len(data) - position > room:
            start = _PICTURE_START.search(data, position, position + room)
            end = data.find(b'"', start.end()) if start else -1
            if start is None or end < 0:
                raise self._too_large()
            room -= start.end() - position
            position = end

    async def read(self, scope: Scope, receive: Receive) -> bytes:
        """Return a request's body, or raise `ApiError` if it is too large or too slow."""
        announced = dict(scope["headers"]).get(b"content-length", b"")
        if announced.isdigit() and (len(announced) > 20 or int(announced) > self._limit):
            raise self._too_large()
        try:
            return await asyncio.wait_for(self._read(receive), self._seconds)
        except asyncio.TimeoutError:
            message = f"the request's body did not arrive in {self._seconds:g} seconds"
            raise ApiError(408, message, code="request_timeout") from None

    async def _read(self, receive: Receive) -> bytes:
        data = bytearray()
        try:
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise client_gone()
                part = message.get("body", b"")
                data.extend(part)
                self._unparsed_bytes += len(part)
                if len(data) > self._limit:
                    raise self._too_large()
                if len(data) > LARGE_BODY_BYTES and self._unparsed_bytes > self._total_limit:
                    raise ApiError(429, "too many large bodies are arriving: try again", code="rate_limit_exceeded")
                if not message.get("more_body"):
                    return bytes(data)
        finally:
            self._unparsed_bytes -= len(data)

    def _too_large(self) -> ApiError:
        message = f"the request's body is over the limit of {self._text_limit:,} bytes"
        if self._picture_limit:
            message += f", and {self._picture_limit:,} more for pictures"
        return ApiError(413, message, code="request_too_large")
