"""What runs in each replica of Ray Serve."""

from contextlib import ExitStack
from typing import Any

import ray
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenplane_engine.frontends.cluster.placement import Placement
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.logs import logging_to_stderr
from tokenplane_engine.frontends.service import Service

_METRICS_SECONDS = 5.0


class ServerReplica:
    """Runs the server's application on one engine, and answers `/metrics` for all the replicas."""

    def __init__(self, placement: Placement, server: ServerConfig) -> None:
        _listen_as_the_node_does()
        self._resources = ExitStack()
        self._resources.enter_context(logging_to_stderr(server))
        self._service = self._resources.enter_context(Service(placement.config_here()))
        self._app = create_app(self._service, server)
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._deployment = context.deployment, context.app_name

    async def __call__(self, request: Request) -> Response:
        if (request.method, request.scope["path"]) == ("GET", "/metrics"):
            headers = request.scope["headers"]
            if await self.metrics(headers):  # Or else the application refuses it, below.
                calls = serve.get_deployment_handle(*self._deployment).broadcast("metrics", headers)
                found = await calls.results_async(timeout_s=_METRICS_SECONDS, return_exceptions=True)
                text = merge_metrics(dict(one for one in found if isinstance(one, tuple)))
                return Response(text, media_type=CONTENT_TYPE_LATEST)
        return _Forward(self._app)

    async def metrics(self, headers: list[tuple[bytes, bytes]]) -> tuple[str, str] | None:
        """Return this replica's name and its metrics, or None if the application refuses these headers."""
        sent: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request"}

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "GET", "path": "/metrics", "query_string": b"", "headers": headers}
        await self._app(scope, receive, send)
        text = b"".join(message.get("body", b"") for message in sent).decode()
        return (self._name, text) if sent[0]["status"] == 200 else None

    def check_health(self) -> None:
        if failure := self._app.state.health.failure:
            raise failure

    def __del__(self) -> None:
        """Close the engine. Serve calls this after the drain, and then kills the process."""
        if hasattr(self, "_resources"):
            self._resources.close()


class _Forward(Response):
    """Hands the whole exchange to an ASGI application. It works because Serve sends a response by calling it."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            """Ray's proxy adds this header itself, with the same id."""
            if message["type"] == "http.response.start":
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        await self._app(scope, receive, send_without_id)


def merge_metrics(texts: dict[str, str]) -> bytes:
    """Join the replicas' metrics, and give each sample the label `replica`."""
    merged: dict[str, Metric] = {}
    for replica, text in sorted(texts.items()):
        for family in text_string_to_metric_families(text):
            samples = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples
            samples += [sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples]

    class Merged(CollectorRegistry):
        def collect(self) -> Any:
            return merged.values()

    return generate_latest(Merged())


def _listen_as_the_node_does() -> None:
    """Keep a replica's gRPC port on loopback if its node is. Serve opens it on every interface, and has no switch."""
    host = ray.util.get_node_ip_address()
    if host in ("127.0.0.1", "::1"):
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
