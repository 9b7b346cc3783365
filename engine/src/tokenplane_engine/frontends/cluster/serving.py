"""The server on Ray Serve: its proxy takes the requests, and each replica runs the whole server's application."""

from __future__ import annotations

import contextlib
import logging
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokenplane import TokenplaneError
from tokenplane_engine.checkpoints.source import find_model
from tokenplane_engine.frontends.cluster.connection import last_line, require_ray
from tokenplane_engine.frontends.cluster.placement import place
from tokenplane_engine.frontends.openai.service import ServiceConfig

if TYPE_CHECKING:
    from tokenplane_engine.frontends.server.config import ServerConfig

_APPLICATION = "tokenplane"
_CHECK_SECONDS = 1.0
_NO_LIMIT = 1 << 20
"""Of requests in a replica, so that they never queue in Ray, and the server's own limit answers."""


def serve_replicas(config: ServiceConfig, server: ServerConfig, *, replicas: int, address: str | None) -> None:
    """Serve until SIGTERM or Ctrl-C, and then drain."""
    require_ray()
    if address is None:
        find_model(config.model)  # One download, and its errors before Ray starts.
    port = _free_port(server.host, server.port) if address is None or not server.port else server.port
    with place(config, replicas, address) as placement:
        from ray import serve

        from tokenplane_engine.frontends.cluster.server_replica import ServerReplica

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        # Serve has one HTTP address on a cluster. Joining it would ignore --host, which may be what keeps us private.
        if (found := serve.status()).proxies or found.applications:
            raise TokenplaneError(
                "Ray Serve already runs on that cluster: stop it with `serve shutdown`, or use another"
            )
        deployment = serve.deployment(
            ServerReplica,
            num_replicas=replicas,
            ray_actor_options=placement.actor_options(),
            max_ongoing_requests=_NO_LIMIT,
            max_constructor_retry_count=replicas,
            health_check_period_s=_CHECK_SECONDS,
            graceful_shutdown_wait_loop_s=0.5,
            graceful_shutdown_timeout_s=server.drain_timeout,
        )
        logs = {"enable_access_log": False, "log_level": "WARNING"}
        try:
            try:
                http = {"host": server.host, "port": port}
                serve.start(proxy_location="HeadOnly", http_options=http, logging_config=logs)
                serve.run(deployment.bind(placement, server), name=_APPLICATION, logging_config=logs)
            except RuntimeError as error:
                causes = _causes(serve.status().applications.get(_APPLICATION)) or [last_line(error)]
                raise TokenplaneError(f"the replicas did not start: {causes[0]}") from error
            with _until_stopped() as stopped:
                host = f"[{server.host}]" if ":" in server.host else server.host
                where = f"{placement.config.settings['backend']}, {replicas} replicas, at http://{host}:{port}/v1"
                print(f"Serving {placement.config.name} on {where}", file=sys.stderr, flush=True)
                _watch(serve, stopped)
            serve.delete(_APPLICATION, _blocking=False)  # This drains, whereas a shutdown ends the proxy at once.
            while _APPLICATION in serve.status().applications:
                time.sleep(0.2)
        finally:
            if address is not None:  # A local Ray ends with this process.
                serve.shutdown()


def _watch(serve: Any, stopped: list[int]) -> None:
    """Ray replaces a replica that fails. This only tells of it."""
    before = "RUNNING"
    while not stopped:
        time.sleep(_CHECK_SECONDS)
        application = serve.status().applications.get(_APPLICATION)
        if application is None:
            raise TokenplaneError("the application is gone from Ray Serve")
        if (state := application.status.name) != before:
            before = state
            print(": ".join([f"the replicas are {state.lower()}", *_causes(application)]), file=sys.stderr, flush=True)


def _causes(application: Any) -> list[str]:
    return [last_line(one.message) for one in application.deployments.values() if one.message] if application else []


@contextlib.contextmanager
def _until_stopped() -> Iterator[list[int]]:
    """Collects the signals that ask for a stop. One that comes afterwards cuts the drain short."""
    stopped: list[int] = []
    old = {
        number: signal.signal(number, lambda got, _: stopped.append(got)) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stopped
    finally:
        for number, handler in old.items():
            signal.signal(number, handler)


def _free_port(host: str, port: int) -> int:
    """Ray's proxy cannot choose a port, and is slow to report one that is taken."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        raise TokenplaneError(f"cannot listen on {host}:{port} ({error.strerror}): change --host or --port") from error
