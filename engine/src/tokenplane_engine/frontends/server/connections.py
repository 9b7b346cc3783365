"""Drops the connections of clients that have stopped sending or reading."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokenplane_engine.frontends.server.request_record import RequestRecord, id_headers, log_record, new_request_id
from tokenplane_engine.frontends.server.route_handler import HELD_BYTES

SWEEP_SECONDS = 0.5
MAX_BACKLOG_BYTES = 256 << 20
"""The memory that all the clients that have stopped reading may hold between them."""
_STALLED_SECONDS = 2.0

log = logging.getLogger("tokenplane.server")


class Connection(H11Protocol):
    """Speaks HTTP through h11, and measures how long its client has stalled.

    uvicorn's other parser, httptools, drops the body of a request that offers an upgrade.
    """

    stalled_seconds = 0.0
    _resumes = 0
    _last_seen: Any = None

    def resume_writing(self) -> None:
        """Count a sign that the client is reading. asyncio calls it when the write buffer has drained."""
        self._resumes += 1
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        """Refuse what is not HTTP, as uvicorn does, but with an id."""
        record = RequestRecord(request_id=new_request_id(), method="other", route="other", status=400, cause="not HTTP")
        log_record(record)
        headers = [(b"content-type", b"text/plain"), (b"connection", b"close"), *id_headers(record.request_id)]
        with suppress(h11.LocalProtocolError):  # A response has begun already.
            start = h11.Response(status_code=400, headers=headers, reason=b"Bad Request")
            for event in (start, h11.Data(data=msg.encode()), h11.EndOfMessage()):
                self.transport.write(self.conn.send(event) or b"")
        self.transport.close()

    def note_progress(self) -> None:
        """Count how long the server has waited for the client to read, or to send a request's headers."""
        unsent = self.transport.get_write_buffer_size()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        is_kept_alive = self.timeout_keep_alive_task is not None
        waits_for_client = unsent or not (is_answering or is_kept_alive)
        seen = (self.cycle, unsent, self._resumes)
        if waits_for_client and seen == self._last_seen:
            self.stalled_seconds += SWEEP_SECONDS
        else:
            self.stalled_seconds = 0.0
        self._last_seen = seen

    def held_bytes(self) -> int:
        """Estimate the memory that the unsent response holds."""
        estimate = self.scope["state"].get(HELD_BYTES) if self.scope else None
        return self.transport.get_write_buffer_size() + (estimate() if estimate else 0)

    def drop(self) -> None:
        """Close at once. An ordinary close would wait until the client had read what is buffered."""
        self.transport.abort()


def sweep(connections: Iterable[Connection], timeout: float) -> None:
    """Drop the connections that have stalled for `timeout` seconds.

    If the other stalled ones hold too much memory between them, drop the largest of those too.
    """
    stalled: dict[Connection, int] = {}
    for connection in list(connections):
        connection.note_progress()
        if connection.stalled_seconds > timeout:
            connection.drop()
        elif connection.stalled_seconds >= _STALLED_SECONDS:
            stalled[connection] = connection.held_bytes()
    backlog = sum(stalled.values())
    for connection in sorted(stalled, key=stalled.__getitem__, reverse=True):
        if backlog <= MAX_BACKLOG_BYTES:
            break
        log.warning("dropping a client that does not read: such clients hold %d MiB", backlog >> 20)
        connection.drop()
        backlog -= stalled[connection]
