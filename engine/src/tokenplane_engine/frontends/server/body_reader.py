"""Reads requests' bodies, within limits on their size, their time and their total."""

import asyncio

from starlette.types import Receive, Scope

from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.responses import client_gone
from tokenplane_engine.frontends.server.thread_pools import LARGE_BODY_BYTES

_MAX_FULL_BODIES = 64
"""The bodies that are arriving may total this many times the limit for one. Small bodies are always read."""


class BodyReader:
    """Reads the bodies of all the requests, and counts the bytes of those that are still arriving."""

    def __init__(self, config: ServerConfig) -> None:
        self._limit = config.max_body_bytes
        self._seconds = config.client_timeout
        self._arriving_bytes = 0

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
                self._arriving_bytes += len(part)
                if len(data) > self._limit:
                    raise self._too_large()
                if len(data) > LARGE_BODY_BYTES and self._arriving_bytes > _MAX_FULL_BODIES * self._limit:
                    raise ApiError(429, "too many large bodies are arriving: try again", code="rate_limit_exceeded")
                if not message.get("more_body"):
                    return bytes(data)
        finally:
            self._arriving_bytes -= len(data)

    def _too_large(self) -> ApiError:
        return ApiError(413, f"the request's body is over the limit of {self._limit:,} bytes", code="request_too_large")
