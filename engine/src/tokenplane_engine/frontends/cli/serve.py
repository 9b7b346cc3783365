"""`tokenplane serve`."""

import os
from typing import Annotated, Any

import typer

from tokenplane import checks
from tokenplane_engine.frontends.cli.options import Model, engine_options, option_group

_KEY_VARIABLE = "TOKENPLANE_API_KEY"


@engine_options
def _served(
    settings: dict[str, Any],
    served_model_name: Annotated[
        str | None, typer.Option(help="What requests call the model.", metavar="NAME", show_default="MODEL")
    ] = None,
    lora: Annotated[
        list[str] | None,
        typer.Option(help="An adapter that requests choose as their model. May be repeated.", metavar="NAME=FOLDER"),
    ] = None,
) -> dict[str, Any]:
    adapters: dict[str, str] = {}
    for pair in lora or ():
        name, _, folder = pair.partition("=")
        checks.require(name and folder, f"--lora takes NAME=FOLDER, not {pair!r}")
        checks.require(name not in adapters, f"--lora has the name {name} twice")
        adapters[name] = folder
    return {"settings": settings, "name": served_model_name, "adapters": adapters}


service_options = option_group("served", _served)
"""Adds the names and the engine's options to a command, which gets `ServiceConfig`'s keywords as the dict `served`."""


def _server(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Server", **more)


@service_options
def serve(
    model: Model,
    served: dict[str, Any],
    host: Annotated[str, _server("The address to listen on. 0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, _server("0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        _server("Require this key. May be repeated.", metavar="KEY", show_default=f"${_KEY_VARIABLE}"),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, _server("Let web pages of this origin in, or * for all. May be repeated.", metavar="ORIGIN")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, _server("A name that clients reach the server by, or *. May be repeated.", metavar="NAME")
    ] = None,
    max_body_bytes: Annotated[int, _server("A larger request gets 413.")] = 4 << 20,
    max_queue: Annotated[int, _server("Requests taken on beyond --max-num-seqs. The next gets 429.")] = 256,
    client_timeout: Annotated[float, _server("The seconds that a client may stop sending or reading for.")] = 60.0,
    step_timeout: Annotated[float, _server("A step of more seconds ends the server with an error.")] = 300.0,
    drain_timeout: Annotated[float, _server("The seconds that requests have to finish after SIGTERM.")] = 30.0,
    replicas: Annotated[int | None, _server("Run this many engines on Ray Serve.")] = None,
    ray_address: Annotated[str | None, _server("A Ray cluster to join.", show_default="a local Ray")] = None,
) -> None:
    """Serve a model through OpenAI's API."""
    from tokenplane_engine.frontends.server.config import ServerConfig
    from tokenplane_engine.frontends.server.process import run_server
    from tokenplane_engine.frontends.service import ServiceConfig

    checks.require(ray_address is None or replicas is not None, "--ray-address needs --replicas")
    service = ServiceConfig(model=model, **served)
    if not api_key and _KEY_VARIABLE in os.environ:
        api_key = [os.environ[_KEY_VARIABLE]]
    server = ServerConfig(
        host=host,
        port=port,
        api_keys=tuple(api_key or ()),
        allowed_origins=allowed_origins or (),
        allowed_hosts=allowed_hosts or (),
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        client_timeout=client_timeout,
        step_timeout=step_timeout,
        drain_timeout=drain_timeout,
    )
    if replicas is None:
        run_server(service, server)
    else:
        from tokenplane_engine.frontends.cluster.serving import serve_replicas

        serve_replicas(service, server, replicas=replicas, address=ray_address)
