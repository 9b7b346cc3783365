"""One completion request, from its first byte to its last. It takes no thread while it waits."""

import asyncio
import functools
import logging
from contextlib import suppress

import attrs
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenplane_engine.frontends.openai.call import Call
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.service import Service
from tokenplane_engine.frontends.server.access import caller_of
from tokenplane_engine.frontends.server.flights import Flight, Flights
from tokenplane_engine.frontends.server.metrics import Metrics
from tokenplane_engine.frontends.server.responses import (
    GONE,
    LAST_EVENT,
    error_response,
    events,
    json_text,
    next_slice,
)
from tokenplane_engine.frontends.server.threads import Threads
from tokenplane_engine.frontends.server.uploads import Uploads

HELD_BYTES = "tokenplane.held_bytes"
"""The key, in an ASGI scope's state, of a function that estimates the memory that the response holds."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

log = logging.getLogger("tokenplane.server")


@attrs.frozen(kw_only=True)
class Shared:
    """What all the exchanges of one application use."""

    service: Service
    flights: Flights
    metrics: Metrics
    uploads: Uploads
    threads: Threads


class Exchange(Response):
    """A response that reads its own request, so that one place knows all that can end either."""

    def __init__(self, route: str, shared: Shared) -> None:
        super().__init__()
        self._route = route
        self._shared = shared
        self._status = GONE
        self._is_streaming = False
        self._note = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(scope, receive, send)
        except ApiError as error:
            self._status, self._note = error.status, f" {error.message!a}" if error.status >= 500 else ""
            with suppress(OSError):
                if self._is_streaming:
                    await _send_body(send, "".join(events([error.body])).encode(), is_last=True)
                elif error.status != GONE:
                    await error_response(error)(scope, receive, send)
        except OSError:  # How some servers tell of a client that has gone.
            pass
        except Exception:
            self._status = 500
            raise
        finally:
            scope.get("state", {}).pop(HELD_BYTES, None)
            self._shared.metrics.count(self._route, self._status)
            log.info("%s %d%s", self._route, self._status, self._note)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        shared = self._shared
        shared.flights.check_room()
        data = await shared.uploads.read(scope, receive)
        flight = shared.flights.admit()
        gone = asyncio.create_task(_disconnect(receive))
        gone.add_done_callback(lambda _: flight.leave())
        try:
            submit = functools.partial(flight.submit, shared.service, self._route, data, caller_of(scope))
            call = await shared.threads.take_in(data, submit)
            del data, submit
            scope.get("state", {})[HELD_BYTES] = lambda: call.held_bytes(flight.pieces)
            if call.streamed:
                await self._stream(call, flight, send)
            else:
                await self._answer(call, flight, send)
        finally:
            gone.cancel()
            flight.cancel()
            shared.flights.release(flight)

    async def _answer(self, call: Call, flight: Flight, send: Send) -> None:
        """Send the whole response. A large one is made as it is read, and so has no stated length."""
        while not call.done():
            await flight.wait()
        threads = self._shared.threads
        text = json_text(call.response())
        data, is_last = await threads.write_out(lambda: next_slice(text))
        headers = [(b"content-type", b"application/json"), (b"x-request-id", call.id.encode())]
        if is_last:
            headers.append((b"content-length", b"%d" % len(data)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while not is_last:
            await _send_body(send, data, is_last=False)
            flight.check_client()
            data, is_last = await threads.write_out(lambda: next_slice(text))
        self._succeed(call, flight)
        await _send_body(send, data, is_last=True)

    async def _stream(self, call: Call, flight: Flight, send: Send) -> None:
        """Send events as tokens come. A slow reader blocks only this task's `send`, and its pieces wait."""
        headers = [*_STREAM_HEADERS, (b"x-request-id", call.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._is_streaming = True
        while not call.ended:
            if not call.done():
                await flight.wait()
            take_slice, is_last = functools.partial(next_slice, events(call.chunks())), False
            while not is_last:
                flight.check_client()
                data, is_last = await self._shared.threads.write_out(take_slice)
                if data:
                    await _send_body(send, data, is_last=False)
        self._succeed(call, flight)
        await _send_body(send, LAST_EVENT, is_last=True)

    def _succeed(self, call: Call, flight: Flight) -> None:
        usage = call.usage()
        read, written = usage["prompt_tokens"], usage["completion_tokens"]
        self._shared.metrics.observe(flight.first_token, flight.last_token, read, written / call.choices)
        self._status, self._note = 200, f" {call.id}: {read} + {written} tokens in {flight.last_token:.2f} s"


async def _send_body(send: Send, data: bytes, *, is_last: bool) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not is_last})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
