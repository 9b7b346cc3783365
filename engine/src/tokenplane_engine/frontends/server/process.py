"""Runs the server's process: it listens, drains on a signal, and exits if its engine fails."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import uvicorn

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.connections import SWEEP_SECONDS, Connection, sweep
from tokenplane_engine.frontends.server.logs import announce, logging_to_stderr
from tokenplane_engine.frontends.service import Service, ServiceConfig

_UNHEALTHY_SECONDS = 2
"""How long `/health` reports a failure before the server stops listening."""
_GRACE_SECONDS = 10
"""How long the step under way has to end, and clients to read that their requests were cancelled."""
_FROZEN_SECONDS = 10
"""How long past its deadline a frozen process lives before it is ended."""
_TICKS_PER_SECOND = 10
"""How often uvicorn calls `on_tick`."""
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep a connection, so that it never closes just as they send on it."""
_SWITCH_SECONDS = 0.0005
"""How long a busy thread keeps the GIL from one that wants it. The engine takes it back several times a step."""

log = logging.getLogger("tokenplane.server")


def run_server(served: ServiceConfig, config: ServerConfig) -> None:
    """Serve until SIGTERM or Ctrl-C. If the engine fails, the process ends with status 1."""
    # The port is claimed before the model loads, and only listens after.
    with logging_to_stderr(config), _bind(config) as listener, Service(served) as service:
        with _address_errors(config):  # Another server may have claimed it too, and been quicker.
            listener.listen()
        sys.setswitchinterval(_SWITCH_SECONDS)
        server = _Server(service, config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises its signal again once it has drained.
            signal.signal(number, server.handle_exit)
        server.run([listener])
    faulthandler.cancel_dump_traceback_later()
    if service.failure:
        announce(config, logging.ERROR, " ".join(["error:", *str(service.failure).split()]))
        os._exit(1)  # An ordinary exit would call on the device, which may never answer.


class _Server(uvicorn.Server):
    def __init__(self, service: Service, config: ServerConfig) -> None:
        app = create_app(service, config, lambda error: log.error("the engine has stopped: %a", str(error)))
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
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
        self._server_config = config
        self._in_flight = app.state.in_flight
        self._unhealthy_ticks = 0
        self._connections = cast(set[Connection], self.server_state.connections)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._sweep()
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        if not (self._server_config.api_keys or self._server_config.is_private()):
            log.warning("anyone who can reach this address can use the model: set --api-key")
        if ":" in host:
            host = f"[{host}]"
        url = f"http://{host}:{port}/v1"
        names = ", ".join(self._service.engines)
        announce(self._server_config, logging.INFO, f"Serving {names} on {self._service.llm.backend} at {url}")

    async def on_tick(self, counter: int) -> bool:
        """Return whether the server should stop, and renew the timer that ends a frozen process."""
        if counter % _TICKS_PER_SECOND == 0:
            self._exit_if_frozen(self._server_config.step_timeout)
        if self._service.failure is not None:
            self._unhealthy_ticks += 1
        return await super().on_tick(counter) or self._unhealthy_ticks > _TICKS_PER_SECOND * _UNHEALTHY_SECONDS

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = 0 if self._service.failure else self._server_config.drain_timeout
        self._exit_if_frozen(seconds + self._server_config.step_timeout + _GRACE_SECONDS)
        log.info("draining: %d requests in flight have %g seconds", len(self._in_flight), seconds)
        loop = asyncio.get_running_loop()
        loop.call_later(seconds, self._end_drain)
        loop.call_later(seconds + _GRACE_SECONDS, self._drop_all)
        await super().shutdown(sockets)
        # A second Ctrl-C leaves requests behind. Each ends quietly once its connection is gone.
        self._drop_all()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_GRACE_SECONDS)

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
        sweep(self._connections, self._server_config.client_timeout)

    def _end_drain(self) -> None:
        count = len(self._in_flight)
        self._in_flight.close()
        log.info("cancelling %d requests", count)

    def _drop_all(self) -> None:
        for connection in list(self._connections):
            connection.drop()

    def _exit_if_frozen(self, seconds: float) -> None:
        """End the process unless this is called again within `seconds`, and a margin.

        A native call that hangs while it holds the GIL stops the watchdog too. This timer needs no GIL.
        """
        faulthandler.dump_traceback_later(seconds + _FROZEN_SECONDS, exit=True)


def _bind(config: ServerConfig) -> socket.socket:
    with _address_errors(config), ExitStack() as guard:
        family, address = config.address()
        listener = guard.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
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
