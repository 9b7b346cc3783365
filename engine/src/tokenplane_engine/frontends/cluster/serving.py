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
from tokenplane_engine.frontends.cluster.connection import last_line, require_ray
from tokenplane_engine.frontends.cluster.placement import place
from tokenplane_engine.frontends.service import ServiceConfig
from tokenplane_engine.models.loading import fetch_model

if TYPE_CHECKING:
    from tokenplane_engine.frontends.server.config import ServerConfig

_APPLICATION = "tokenplane"
_CHECK_SECONDS = 1.0
_NO_LIMIT = 1 << 20
"""The requests that Ray may give one replica. They never queue in Ray, so the server's own limit applies."""


def serve_replicas(config: ServiceConfig, server: ServerConfig, *, replicas: int, address: str | None) -> None:
    """Serve until SIGTERM or Ctrl-C, and then drain."""
    require_ray()
    if address is None:  # Download once for all the replicas, and report any error before Ray starts.
        fetch_model(config.model, config.settings.get("revision"), runner=config.settings.get("runner", "auto"))
        for side in config.side_models:
            fetch_model(side.model, side.revision, runner="pooling")
    port = server.port
    if address is None or port == 0:
        port = _free_port(server.host, port)
    with place(config, replicas, address) as placement:
        from ray import serve

        from tokenplane_engine.frontends.cluster.server_replica import ServerReplica

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        # Serve has one HTTP address on a cluster. Joining it would ignore --host, which may be what keeps us private.
        status = serve.status()
        if status.proxies or status.applications:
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
    """Report each change in the replicas' state until a signal comes. Ray itself replaces a replica that fails."""
    before = "RUNNING"
    while not stopped:
        time.sleep(_CHECK_SECONDS)
        application = serve.status().applications.get(_APPLICATION)
        if application is None:
            raise TokenplaneError("the application is gone from Ray Serve")
        state = application.status.name
        if state != before:
            before = state
            print(": ".join([f"the replicas are {state.lower()}", *_causes(application)]), file=sys.stderr, flush=True)


def _causes(application: Any) -> list[str]:
    """Return what Ray says is wrong with each of an application's deployments."""
    if application is None:
        return []
    return [last_line(deployment.message) for deployment in application.deployments.values() if deployment.message]


@contextlib.contextmanager
def _until_stopped() -> Iterator[list[int]]:
    """Collect the signals that ask for a stop. One that comes afterwards cuts the drain short."""
    stopped: list[int] = []
    old = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        old[number] = signal.signal(number, lambda received, _: stopped.append(received))
    try:
        yield stopped
    finally:
        for number, handler in old.items():
            signal.signal(number, handler)


def _free_port(host: str, port: int) -> int:
    """Check that `port` is free, or choose one for 0. Ray's proxy cannot choose, and is slow to report a taken one."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        raise TokenplaneError(f"cannot listen on {host}:{port} ({error.strerror}): change --host or --port") from error
