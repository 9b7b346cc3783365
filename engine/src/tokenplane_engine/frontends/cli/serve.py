"""`tokenplane serve`."""

import os
from typing import Annotated, Any

from tokenplane import checks
from tokenplane_engine.frontends.cli.config_file import use_config_file
from tokenplane_engine.frontends.cli.options import Model, engine_options, help_group, option_group

_KEY_VARIABLE = "TOKENPLANE_API_KEY"

_common = help_group(None)
_hardware = help_group("Hardware")
_access = help_group("Web pages and proxies")
_limits = help_group("Limits")
_logging = help_group("Logging")
_replicas = help_group("Replicas")


@engine_options
def _served(
    settings: dict[str, Any],
    embedding_model: Annotated[
        list[str] | None, _common("Also serve this embedding model. May be repeated.", "[NAME=]MODEL")
    ] = None,
    rerank_model: Annotated[
        list[str] | None, _common("Also serve this cross-encoder. May be repeated.", "[NAME=]MODEL")
    ] = None,
    retrieval_backend: Annotated[
        str | None, _hardware("The backend of the embedding and rerank models.", "NAME", show_default="--backend")
    ] = None,
    served_model_name: Annotated[
        str | None, _common("What requests call the model.", "NAME", show_default="MODEL")
    ] = None,
    lora: Annotated[
        list[str] | None, _common("An adapter that requests choose as their model. May be repeated.", "NAME=FOLDER")
    ] = None,
) -> dict[str, Any]:
    from tokenplane_engine.frontends.service import SideModel
    from tokenplane_engine.models.tasks import Task

    side_models = []
    by_task: dict[Task, list[str] | None] = {"embed": embedding_model, "score": rerank_model}
    for task, words in by_task.items():
        for word in words or ():
            name, model = _split_name(word)
            side_models.append(SideModel(name=name, model=model, task=task, backend=retrieval_backend))
    checks.require(
        side_models or not retrieval_backend, "--retrieval-backend needs --embedding-model or --rerank-model"
    )
    adapters: dict[str, str] = {}
    for pair in lora or ():
        name, _, folder = pair.partition("=")
        checks.require(name and folder, f"--lora takes NAME=FOLDER, not {pair!r}")
        checks.require(name not in adapters, f"--lora has the name {name} twice")
        adapters[name] = folder
    return {"settings": settings, "name": served_model_name, "adapters": adapters, "side_models": tuple(side_models)}


def _split_name(word: str) -> tuple[str, str]:
    """Read [NAME=]MODEL. A model with no name is called as it was typed."""
    name, equals, model = word.partition("=")
    if not equals or os.path.exists(word):
        name = model = word
    checks.require(name and model, f"--embedding-model and --rerank-model take MODEL or NAME=MODEL, not {word!r}")
    return name, model


service_options = option_group("served", _served)
"""Adds the names and the engine's options to a command, which gets `ServiceConfig`'s keywords as the dict `served`."""


@service_options
def serve(
    model: Model,
    served: dict[str, Any],
    host: Annotated[str, _common("The address to listen on. 0.0.0.0 opens it to the network.", "HOST")] = "127.0.0.1",
    port: Annotated[int, _common("The port to listen on. 0 takes a free one.", "N")] = 8000,
    api_key: Annotated[
        list[str] | None, _common("Require this key. May be repeated.", "KEY", show_default=f"${_KEY_VARIABLE}")
    ] = None,
    config: Annotated[
        str | None,
        _common(
            "A YAML file of these options, and of MODEL as `model`. The command line wins.",
            "FILE",
            is_eager=True,
            callback=use_config_file,
        ),
    ] = None,
    log_level: Annotated[str, _logging("debug, info, warning or error.", "LEVEL")] = "info",
    log_format: Annotated[str, _logging("text, or json for one object a line.", "FORMAT")] = "text",
    allowed_origins: Annotated[
        list[str] | None, _access("Let web pages of this origin in, or * for all. May be repeated.", "ORIGIN")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, _access("A name that clients reach the server by, or *. May be repeated.", "NAME")
    ] = None,
    max_body_bytes: Annotated[int, _limits("A larger request gets 413. Pictures do not count.", "N")] = 4 << 20,
    max_picture_bytes: Annotated[int, _limits("The most bytes of base64 pictures in a request.", "N")] = 32 << 20,
    max_queue: Annotated[int, _limits("Requests taken on beyond --max-num-seqs. The next gets 429.", "N")] = 256,
    client_timeout: Annotated[float, _limits("How long a client may stop sending or reading.", "SECONDS")] = 60.0,
    step_timeout: Annotated[float, _limits("A longer step ends the server with an error.", "SECONDS")] = 300.0,
    drain_timeout: Annotated[float, _limits("How long requests have to finish after SIGTERM.", "SECONDS")] = 30.0,
    replicas: Annotated[int | None, _replicas("Run this many engines on Ray Serve.", "N")] = None,
    ray_address: Annotated[
        str | None, _replicas("A Ray cluster to join.", "HOST:PORT", show_default="a local Ray")
    ] = None,
) -> None:
    """Serve models through OpenAI's and Anthropic's APIs."""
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
        max_picture_bytes=max_picture_bytes,
        max_queue=max_queue,
        client_timeout=client_timeout,
        step_timeout=step_timeout,
        drain_timeout=drain_timeout,
        log_level=log_level,
        log_format=log_format,
    )
    if replicas is None:
        run_server(service, server)
    else:
        from tokenplane_engine.frontends.cluster.serving import serve_replicas

        serve_replicas(service, server, replicas=replicas, address=ray_address)
