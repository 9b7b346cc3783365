"""One completion request, from its first byte to its last. It takes no thread while it waits."""

import asyncio
import logging
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenplane_engine.api.call import Call
from tokenplane_engine.api.errors import ApiError
from tokenplane_engine.api.service import Service
from tokenplane_engine.server.flights import Flight, Flights
from tokenplane_engine.server.metrics import Metrics
from tokenplane_engine.server.responses import LAST_EVENT, error_response, events, json_response

BODY_SECONDS = 60
_GONE = 499
"""The status that stands for a client that left, as in nginx's logs."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

log = logging.getLogger("tokenplane.server")


class Exchange(Response):
    """A response that reads its own request, so that one place knows all that can end either."""

    def __init__(self, route: str, service: Service, flights: Flights, metrics: Metrics, max_body_bytes: int) -> None:
        super().__init__()
        self._route = route
        self._service = service
        self._flights = flights
        self._metrics = metrics
        self._max_body_bytes = max_body_bytes
        self._status = _GONE
        self._is_streaming = False
        self._note = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._flights.check_room()
            data = await self._read(scope, receive)
            flight = self._flights.admit()
            gone = asyncio.create_task(_disconnect(receive))
            gone.add_done_callback(lambda _: flight.news.set())
            try:
                call = await flight.submit(self._service, self._route, data)
                del data
                if call.streamed:
                    await self._stream(call, flight, gone, send)
                else:
                    await self._answer(call, flight, gone, scope, receive, send)
            finally:
                gone.cancel()
                flight.cancel()
                self._flights.release(flight)
        except ApiError as error:
            self._status, self._note = error.status, f" {error.message!a}" if error.status >= 500 else ""
            with suppress(OSError):
                if self._is_streaming:
                    await send({"type": "http.response.body", "body": events([error.body])})
                elif error.status != _GONE:
                    await error_response(error)(scope, receive, send)
        except OSError:  # How some servers tell of a client that has gone.
            pass
        except Exception:
            self._status = 500
            raise
        finally:
            self._metrics.count(self._route, self._status)
            log.info("%s %d%s", self._route, self._status, self._note)

    async def _read(self, scope: Scope, receive: Receive) -> bytes:
        limit, data = self._max_body_bytes, bytearray()
        too_large = f"the request's body is over the limit of {limit:,} bytes"
        announced = dict(scope["headers"]).get(b"content-length", b"")
        if announced.isdigit() and (len(announced) > 20 or int(announced) > limit):
            raise ApiError(413, too_large, code="request_too_large")

        async def read() -> bytes:
            while (message := await receive())["type"] == "http.request":
                data.extend(message.get("body", b""))
                if len(data) > limit:
                    raise ApiError(413, too_large, code="request_too_large")
                if not message.get("more_body"):
                    return bytes(data)
            raise ApiError(_GONE, "the client has gone")

        try:
            return await asyncio.wait_for(read(), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the request's body did not arrive in {BODY_SECONDS} seconds") from None

    async def _answer(
        self, call: Call, flight: Flight, gone: asyncio.Task[None], scope: Scope, receive: Receive, send: Send
    ) -> None:
        while not call.done():
            await _wait(flight, gone)
        response = await asyncio.to_thread(lambda: json_response(call.result()))
        response.headers["x-request-id"] = call.id
        self._succeed(call, flight)
        await response(scope, receive, send)

    async def _stream(self, call: Call, flight: Flight, gone: asyncio.Task[None], send: Send) -> None:
        """A slow reader blocks only this task's `send`. Its pieces wait in its handle."""
        headers = [*_STREAM_HEADERS, (b"x-request-id", call.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._is_streaming = True
        while True:
            data = events(call.chunks())
            if call.ended:
                break
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
            if call.backlog or call.done():
                flight.news.set()
                await asyncio.sleep(0)
            await _wait(flight, gone)
        self._succeed(call, flight)
        await send({"type": "http.response.body", "body": data + LAST_EVENT})

    def _succeed(self, call: Call, flight: Flight) -> None:
        usage = call.usage()
        read, written = usage["prompt_tokens"], usage["completion_tokens"]
        self._metrics.observe(flight.first_token, flight.last_token, read, written / call.choices)
        self._status, self._note = 200, f" {call.id}: {read} + {written} tokens in {flight.last_token:.2f} s"


async def _wait(flight: Flight, gone: asyncio.Task[None]) -> None:
    if not gone.done():
        await flight.news.wait()
        flight.news.clear()
    if gone.done():
        raise ApiError(_GONE, "the client has gone")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
