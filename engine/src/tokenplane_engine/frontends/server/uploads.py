"""Reads requests' bodies, within limits on their size, their time and their total."""

import asyncio

from starlette.types import Receive, Scope

from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.responses import client_gone
from tokenplane_engine.frontends.server.threads import LARGE_BODY_BYTES

_MOST_FULL_BODIES = 64
"""The bodies that are arriving may together be as large as so many of the largest size. Small ones are always read."""


class Uploads:
    def __init__(self, config: ServerConfig) -> None:
        self._limit = config.max_body_bytes
        self._seconds = config.client_timeout
        self._arrived = 0

    async def read(self, scope: Scope, receive: Receive) -> bytes:
        announced = dict(scope["headers"]).get(b"content-length", b"")
        if announced.isdigit() and (len(announced) > 20 or int(announced) > self._limit):
            raise self._too_large()
        try:
            return await asyncio.wait_for(self._read(receive), self._seconds)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the request's body did not arrive in {self._seconds:g} seconds") from None

    async def _read(self, receive: Receive) -> bytes:
        data = bytearray()
        try:
            while (message := await receive())["type"] == "http.request":
                part = message.get("body", b"")
                data.extend(part)
                self._arrived += len(part)
                if len(data) > self._limit:
                    raise self._too_large()
                if len(data) > LARGE_BODY_BYTES and self._arrived > _MOST_FULL_BODIES * self._limit:
                    raise ApiError(429, "too many large bodies are arriving: try again", code="rate_limit_exceeded")
                if not message.get("more_body"):
                    return bytes(data)
            raise client_gone()
        finally:
            self._arrived -= len(data)

    def _too_large(self) -> ApiError:
        return ApiError(413, f"the request's body is over the limit of {self._limit:,} bytes", code="request_too_large")
