"""Writes the server's log to standard error, as text or as one JSON object a line."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from typing import Any

from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.error_causes import traceback_of

FIELDS = "tokenplane_fields"
"""The key, in a log call's `extra`, of a dict that the JSON format adds to its own keys."""

_DROPPED = ("Unsupported upgrade request", "No supported WebSocket library", "Invalid HTTP request received")
"""Lines of uvicorn's. An offer of another protocol is simply not taken up, and an invalid request has our own line."""


class _Formatter(logging.Formatter):
    """Never writes an exception's message, which may quote a request."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        message = record.getMessage().strip()
        error = record.exc_info[1] if record.exc_info else None
        frames = traceback_of(error) if error else None
        if not self._as_json:
            line = f"{time} {record.levelname} {message}"
            return f"{line} traceback={frames!a}" if frames else line
        fields: dict[str, Any] = {"time": time, "level": record.levelname.lower(), "message": message}
        fields |= {"traceback": frames, **getattr(record, FIELDS, {})}
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def announce(config: ServerConfig, level: int, text: str) -> None:
    """Write a line that scripts wait for, whatever the log's level. In the text format it stands alone."""
    if config.log_format == "json":
        record = logging.makeLogRecord({"msg": text, "levelname": logging.getLevelName(level)})
        text = _Formatter(as_json=True).format(record)
    print(text, file=sys.stderr, flush=True)


@contextmanager
def logging_to_stderr(config: ServerConfig) -> Iterator[None]:
    """Within the block, write every logger's lines in the server's format. Other libraries' start at warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=config.log_format == "json"))
    handler.addFilter(lambda record: not str(record.msg).startswith(_DROPPED))
    level = getattr(logging, config.log_level.upper())
    with ExitStack() as restore:
        for name in ("tokenplane", "tokenplane.commit"):
            restore.enter_context(_redirected(logging.getLogger(name), handler, level))
        for name in ("uvicorn", "asyncio", "huggingface_hub", "py.warnings"):
            restore.enter_context(_redirected(logging.getLogger(name), handler, max(level, logging.WARNING)))
        logging.captureWarnings(True)
        restore.callback(logging.captureWarnings, False)
        yield


@contextmanager
def _redirected(logger: logging.Logger, handler: logging.Handler, level: int) -> Iterator[None]:
    old_handlers = logger.handlers
    old_propagate = logger.propagate
    old_level = logger.level
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers = old_handlers
        logger.propagate = old_propagate
        logger.setLevel(old_level)
