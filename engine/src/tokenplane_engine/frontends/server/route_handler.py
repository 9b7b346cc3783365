"""Handles one request to a route of the table, from its first byte to its last. It takes no thread while it waits."""

import asyncio
import functools
from contextlib import suppress
from typing import Any

import attrs
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from tokenplane_engine.frontends.openai.answer import Answer
from tokenplane_engine.frontends.openai.bounds import check_containers
from tokenplane_engine.frontends.openai.errors import ApiError, crash_error
from tokenplane_engine.frontends.openai.schema import parse_json
from tokenplane_engine.frontends.routes import ROUTES
from tokenplane_engine.frontends.server.access import caller_of
from tokenplane_engine.frontends.server.body_reader import BodyReader
from tokenplane_engine.frontends.server.heavy_bodies import is_heavy
from tokenplane_engine.frontends.server.in_flight import InFlightRequest, InFlightRequests
from tokenplane_engine.frontends.server.metrics import Metrics
from tokenplane_engine.frontends.server.request_record import RequestRecord
from tokenplane_engine.frontends.server.responses import (
    CLIENT_GONE,
    LAST_EVENT,
    client_gone,
    error_response,
    events,
    json_text,
    next_slice,
)
from tokenplane_engine.frontends.server.thread_pools import LARGE_BODY_BYTES, ThreadPools
from tokenplane_engine.frontends.service import Service

HELD_BYTES = "tokenplane.held_bytes"
"""The key, in an ASGI scope's state, of a function that estimates the memory that the response holds."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@attrs.frozen(kw_only=True)
class HandlerContext:
    """Holds what all the handlers of one application share."""

    service: Service
    in_flight: InFlightRequests
    metrics: Metrics
    body_reader: BodyReader
    threads: ThreadPools


class RouteHandler(Response):
    """Reads a request's body, runs it, and sends the response.

    It is a `Response` that reads its own request, so that one place sees everything that can end either.
    """

    def __init__(self, record: RequestRecord, context: HandlerContext) -> None:
        super().__init__()
        self._record = record
        self._context = context
        self._names_events = ROUTES[record.route].names_events
        self._has_begun = False
        self._stream: Answer | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(scope, receive, functools.partial(_send_or_leave, send))
        except ApiError as error:
            await self._fail(error, scope, receive, send)
        except Exception as crash:
            await self._fail(crash_error(crash), scope, receive, send)
        finally:
            scope.get("state", {}).pop(HELD_BYTES, None)

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        """Report an error in the way that is still open. A whole response that has begun is just cut short."""
        self._record.note_error(error)
        if error.status == CLIENT_GONE:
            return
        with suppress(OSError):
            if self._stream:
                text = "".join(events(self._stream.error_chunks(error), named=self._names_events))
                await _send_body(send, text.encode(), is_last=True)
            elif not self._has_begun:
                await error_response(self._record.route, error)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = self._context
        context.in_flight.check_room()
        data = await context.body_reader.read(scope, receive)
        request = context.in_flight.admit()
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        disconnect.add_done_callback(lambda _: request.note_disconnect())
        try:
            with context.body_reader.parsing(data):
                call = await self._take_in(request, data, caller_of(scope))
            del data  # A large body should not stay in memory while the response is made.
            scope.get("state", {})[HELD_BYTES] = lambda: call.held_bytes(request.pieces)
            if call.streamed:
                await self._send_stream(call, request, send)
            else:
                await self._send_whole(call, request, send)
        finally:
            disconnect.cancel()
            request.cancel()
            context.in_flight.release(request)

    async def _take_in(self, request: InFlightRequest, data: bytes, caller: str) -> Answer:
        """Parse and submit a request, on the threads that suit the work that it takes."""
        context = self._context

        def parse() -> Any:
            request.check_client()
            context.body_reader.check_text(data)
            check_containers(data.decode(errors="replace"))
            return parse_json(data)

        def submit(body: Any) -> Answer:
            return request.submit(context.service, self._record, body, caller)

        def submit_if_light() -> Answer | None:
            body = parse()
            return None if is_heavy(body) else submit(body)

        if len(data) <= LARGE_BODY_BYTES:
            call = await context.threads.run_light_intake(submit_if_light)
            if call is not None:
                return call
        return await context.threads.run_heavy_intake(lambda: submit(parse()))

    async def _send_whole(self, call: Answer, request: InFlightRequest, send: Send) -> None:
        """Send the whole response. A large one is made as it is read, and so has no stated length."""
        while not call.done():
            await request.wait()
        threads = self._context.threads
        text = json_text(await threads.run_response(call.response))
        data, is_last = await threads.run_response(lambda: next_slice(text))
        headers = [(b"content-type", b"application/json")]
        if is_last:
            headers.append((b"content-length", b"%d" % len(data)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_begun = True
        while not is_last:
            await _send_body(send, data, is_last=False)
            request.check_client()
            data, is_last = await threads.run_response(lambda: next_slice(text))
        self._record_success(call, request)
        await _send_body(send, data, is_last=True)

    async def _send_stream(self, call: Answer, request: InFlightRequest, send: Send) -> None:
        """Send events as tokens come. A slow reader blocks only this task's `send`, and its pieces wait."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._stream = call
        while not call.ended:
            if not call.done():
                await request.wait()
            take_slice = functools.partial(next_slice, events(call.chunks(), named=self._names_events))
            is_last = False
            while not is_last:
                request.check_client()
                data, is_last = await self._context.threads.run_response(take_slice)
                if data:
                    await _send_body(send, data, is_last=False)
        self._record_success(call, request)
        await _send_body(send, b"" if self._names_events else LAST_EVENT, is_last=True)

    def _record_success(self, call: Answer, request: InFlightRequest) -> None:
        usage = call.usage()
        record = self._record
        record.prompt_tokens = usage["prompt_tokens"]
        record.completion_tokens = usage["completion_tokens"]
        if not (record.model and request.pieces):  # No engine had a part in it.
            return
        metrics = self._context.metrics
        last = request.seconds_to_last_token
        metrics.observe_answer(record.model, last, usage["prompt_tokens"])
        if call.choices:
            tokens_per_choice = usage["completion_tokens"] / call.choices
            metrics.observe_tokens(record.model, request.seconds_to_first_token, last, tokens_per_choice)


async def _send_or_leave(send: Send, message: Message) -> None:
    try:
        await send(message)
    except OSError:  # This is how some ASGI servers report that the client has gone.
        raise client_gone() from None


async def _send_body(send: Send, data: bytes, *, is_last: bool) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not is_last})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
