"""Gives each request an id, and reports how it ended: with one line in the log, and one count in the metrics."""

import logging
import re
import secrets
import time

import attrs
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenplane_engine.frontends.openai.errors import ApiError, crash_error
from tokenplane_engine.frontends.routes import ROUTES
from tokenplane_engine.frontends.server.error_causes import describe_cause, traceback_of
from tokenplane_engine.frontends.server.logs import FIELDS
from tokenplane_engine.frontends.server.metrics import Metrics
from tokenplane_engine.frontends.server.responses import CLIENT_GONE, error_response

_RECORD = "tokenplane.record"
_SANE_ID = re.compile(r"[A-Za-z0-9._:=+/@|;-]{1,128}")
_ID_HEADERS = (b"x-request-id", b"request-id")
"""OpenAI's clients read the first, and Anthropic's the second."""
_METHODS = ("GET", "POST", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE")
_PROBES = ("/health", "/metrics")
_KNOWN_PATHS = {*ROUTES, *_PROBES, "/v1/models", "/openapi.json"}

log = logging.getLogger("tokenplane.server")


@attrs.define(kw_only=True)
class RequestRecord:
    """Holds what the log says of one request. Apart from the id, none of it is the client's own text."""

    request_id: str
    method: str
    route: str
    status: int = CLIENT_GONE
    model: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: float = 0.0
    cause: str | None = None
    traceback: str | None = None

    @property
    def is_good_probe(self) -> bool:
        """Whether a monitor has asked, and found nothing wrong."""
        return self.route in _PROBES and self.status == 200

    def note_error(self, error: ApiError) -> None:
        """Note the error that ends the request. It may come after a stream has begun with 200."""
        self.status = error.status
        self.cause = describe_cause(error, ROUTES.get(self.route))
        self.traceback = traceback_of(error)

    def text(self) -> str:
        """Return the line for the log's text format."""
        words = [self.method, self.route, str(self.status), f"id={self.request_id}"]
        if self.model is not None:
            words.append(f"model={self.model}")
        if self.prompt_tokens is not None:
            words.append(f"prompt_tokens={self.prompt_tokens} completion_tokens={self.completion_tokens}")
        words.append(f"seconds={self.seconds:.3f}")
        if self.cause is not None:
            words.append(f"cause={self.cause!a}")
        if self.traceback is not None:
            words.append(f"traceback={self.traceback!a}")
        return " ".join(words)


class RecordMiddleware:
    """Sees every request from outside the other middleware, so that refusals have ids and lines too."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = _new_record(scope)
        scope[_RECORD] = record
        started = time.monotonic()
        has_begun = False
        sent_status = CLIENT_GONE

        async def send_with_id(message: Message) -> None:
            nonlocal has_begun, sent_status
            if message["type"] == "http.response.start":
                has_begun = True
                sent_status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), *id_headers(record.request_id)]}
            elif not message.get("more_body") and record.cause is None:
                record.status = sent_status
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as crash:  # It ends here, or the HTTP server would log its message, which may quote text.
            error = crash_error(crash)
            record.note_error(error)
            if not has_begun:
                await error_response(scope["path"], error)(scope, receive, send_with_id)
        finally:
            record.seconds = round(time.monotonic() - started, 3)
            if not record.is_good_probe:
                self._metrics.count(record.route, record.status, record.model)
            log_record(record)


def log_record(record: RequestRecord) -> None:
    """Write a request's line, at the level that its status calls for."""
    if record.is_good_probe:
        level = logging.DEBUG
    elif record.status >= 500:
        level = logging.ERROR
    elif 400 <= record.status < CLIENT_GONE:
        level = logging.WARNING
    else:
        level = logging.INFO
    if log.isEnabledFor(level):
        log.log(level, "%s", record.text(), extra={FIELDS: {"message": "request", **attrs.asdict(record)}})


def record_of(scope: Scope) -> RequestRecord:
    """Return the record of the request that `scope` describes."""
    record: RequestRecord = scope[_RECORD]
    return record


def new_request_id() -> str:
    """Return an id for a request that brought none."""
    return f"req_{secrets.token_hex(12)}"


def id_headers(request_id: str) -> list[tuple[bytes, bytes]]:
    """Return the headers that tell a client its request's id."""
    return [(name, request_id.encode()) for name in _ID_HEADERS]


def _new_record(scope: Scope) -> RequestRecord:
    given = Headers(scope=scope).get("x-request-id", "")
    path = scope["path"]
    if path.startswith("/v1/models/"):
        path = "/v1/models"
    return RequestRecord(
        request_id=given if _SANE_ID.fullmatch(given) else new_request_id(),
        method=scope["method"] if scope["method"] in _METHODS else "other",
        route=path if path in _KNOWN_PATHS else "other",
    )
