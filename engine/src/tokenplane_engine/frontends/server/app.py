"""Builds the FastAPI application, with its routes, middleware and error handlers."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.openai.errors import ApiError, stopped_error
from tokenplane_engine.frontends.routes import ROUTES
from tokenplane_engine.frontends.server.access import AccessMiddleware
from tokenplane_engine.frontends.server.body_reader import BodyReader
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.in_flight import InFlightRequests
from tokenplane_engine.frontends.server.metrics import Metrics
from tokenplane_engine.frontends.server.request_record import RecordMiddleware, record_of
from tokenplane_engine.frontends.server.responses import error_response, json_response
from tokenplane_engine.frontends.server.route_handler import HandlerContext, RouteHandler
from tokenplane_engine.frontends.server.thread_pools import ThreadPools
from tokenplane_engine.frontends.service import Service

_SCHEMAS = "#/components/schemas/"


def create_app(
    service: Service, config: ServerConfig, on_failure: Callable[[TokenplaneError], object] | None = None
) -> FastAPI:
    """Return the application that serves `service`. It needs no lifespan events.

    `on_failure` is called if an engine stops, as in `LLM.supervise`.
    """
    app = _App(
        title="Tokenplane", version=importlib.metadata.version("tokenplane-engine"), docs_url=None, redoc_url=None
    )
    app.router.redirect_slashes = False
    metrics = Metrics(service)
    in_flight = InFlightRequests(service.llm.max_num_seqs + config.max_queue)
    app.state.in_flight = in_flight
    app.state.health = service
    metrics.in_flight.set_function(in_flight.__len__)
    for llm in service.engines.values():
        llm.supervise(on_failure or (lambda _: None), step_timeout=config.step_timeout)
    body_reader = BodyReader(config, takes_pictures=service.takes_pictures)
    context = HandlerContext(
        service=service, in_flight=in_flight, metrics=metrics, body_reader=body_reader, threads=ThreadPools()
    )
    app.add_middleware(AccessMiddleware, config=config, is_private=config.is_private())
    if config.allowed_origins:  # It is added later, so it runs earlier: a browser sends no key with its preflight.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after", "x-request-id", "request-id"],
        )
    app.add_middleware(RecordMiddleware, metrics=metrics)

    def add_route(route: str, body: type) -> None:
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + body.__name__}}}

        @app.post(route, openapi_extra={"requestBody": {"required": True, "content": content}})
        async def handle(request: Request) -> Response:
            return RouteHandler(record_of(request.scope), context)

    for path, route in ROUTES.items():
        add_route(path, route.body)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": service.models()})

    @app.get("/v1/models/{model:path}")
    async def describe_model(model: str) -> Response:
        return json_response(service.describe(model))

    @app.get("/health")
    async def health() -> Response:
        if service.failure:
            raise stopped_error(service.failure)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def read_metrics() -> Response:
        return Response(metrics.render(), media_type="text/plain; version=0.0.4")

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        record_of(request.scope).note_error(error)
        return error_response(request.scope["path"], error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no route {request.method} {request.scope['path']!r:.80}"
        response = await refuse(request, ApiError(error.status_code, message, code="unknown_url"))
        response.headers.update(error.headers or {})
        return response

    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the bodies' schemas to the document. The API layer validates them, so FastAPI does not know them."""
        document = super().openapi()
        bodies = [(route.body, "validation") for route in ROUTES.values()]
        schemas = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")[1]["$defs"]  # type: ignore[arg-type]
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return document
