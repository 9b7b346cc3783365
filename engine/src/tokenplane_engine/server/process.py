"""A server's life: it listens, drains on a signal, and ends with its engine."""

import asyncio
import faulthandler
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn

from tokenplane import TokenplaneError
from tokenplane_engine.api.service import Service, ServiceConfig
from tokenplane_engine.server.app import create_app
from tokenplane_engine.server.config import ServerConfig

_RED_SECONDS = 2
"""How long `/health` reports a failure before the server stops listening."""
_LAST_WORDS_SECONDS = 10
"""How long the step under way has to end, and clients to read that their requests were cancelled."""
_FROZEN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep a connection, so that it never closes just as they send on it."""

log = logging.getLogger("tokenplane.server")


def run_server(served: ServiceConfig, config: ServerConfig) -> None:
    """Serve until SIGTERM or Ctrl-C. If the engine fails, the process ends with status 1."""
    # The port is claimed before the model loads, and only listens after.
    with _bind(config) as listener, Service(served) as service:
        with _address_errors(config):  # Another server may have claimed it too, and been quicker.
            listener.listen()
        _log_to_stderr()
        server = _Server(service, config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises its signal again once it has drained.
            signal.signal(number, server.handle_exit)
        server.run([listener])
    faulthandler.cancel_dump_traceback_later()
    if service.failure:
        print("error:", " ".join(str(service.failure).split()), file=sys.stderr, flush=True)
        os._exit(1)  # An ordinary exit would call on the device, which may never answer.


class _Server(uvicorn.Server):
    def __init__(self, service: Service, config: ServerConfig) -> None:
        app = create_app(service, config, lambda error: log.error("the engine has stopped: %a", str(error)))
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self._service = service
        self._own = config
        self._flights = app.state.flights
        self._red_ticks = 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        if self._own.api_key is None and not ipaddress.ip_address(host).is_loopback:
            log.warning("anyone who can reach this address can use the model: set --api-key")
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {self._service.name} on {self._service.llm.backend} at {url}", file=sys.stderr, flush=True)

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls it ten times a second, and stops if it is true."""
        if counter % 10 == 0:
            self._end_if_frozen(self._own.step_timeout)
        self._red_ticks += self._service.failure is not None
        return await super().on_tick(counter) or self._red_ticks > 10 * _RED_SECONDS

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = 0 if self._service.failure else self._own.drain_timeout
        self.config.timeout_graceful_shutdown = int(seconds) + 1 + _LAST_WORDS_SECONDS
        self._end_if_frozen(seconds + self._own.step_timeout)
        log.info("draining: %d requests in flight have %g seconds", len(self._flights), seconds)
        asyncio.get_running_loop().call_later(seconds, self._end_drain)
        await super().shutdown(sockets)

    def _end_drain(self) -> None:
        count = len(self._flights)
        self._flights.close()
        log.info("cancelling %d requests", count)

    def _end_if_frozen(self, seconds: float) -> None:
        """A native call that hangs while it holds the GIL stops the watchdog too. This timer needs no GIL."""
        faulthandler.dump_traceback_later(seconds + _FROZEN_SECONDS, exit=True)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for logger, level in ((log, logging.INFO), (logging.getLogger("uvicorn"), logging.WARNING)):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def _bind(config: ServerConfig) -> socket.socket:
    with _address_errors(config), ExitStack() as guard:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = guard.enter_context(socket.socket(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        guard.pop_all()
    return listener


@contextmanager
def _address_errors(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        message = f"cannot listen on {config.host} port {config.port}: {getattr(error, 'strerror', error)}"
        raise TokenplaneError(f"{message}: choose another --host or --port") from error
