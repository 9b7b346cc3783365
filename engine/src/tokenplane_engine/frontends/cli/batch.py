"""`tokenplane batch`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenplane import checks
from tokenplane_engine.frontends.cli.options import Model
from tokenplane_engine.frontends.cli.serve import service_options


@service_options
def batch(
    model: Model,
    source: Annotated[Path, typer.Argument(help="One request a line.", metavar="IN.jsonl", show_default=False)],
    target: Annotated[Path, typer.Argument(help="Gets one record a line.", metavar="OUT.jsonl", show_default=False)],
    served: dict[str, Any],
    replicas: Annotated[int | None, typer.Option(help="Run this many engines on Ray Data.", min=1)] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="The cluster for --replicas.", metavar="HOST:PORT", show_default="a local Ray")
    ] = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. If it stops, the same command resumes it."""
    from tokenplane_engine.frontends.batch.job import Answerer, answer_here, run_job
    from tokenplane_engine.frontends.service import ServiceConfig

    checks.require(replicas or ray_address is None, "--ray-address needs --replicas")
    answerer: Answerer = answer_here
    if replicas:
        from tokenplane_engine.frontends.cluster.batching import answer_on_replicas
        from tokenplane_engine.frontends.cluster.connection import require_ray

        require_ray()
        answerer = functools.partial(answer_on_replicas, replicas=replicas, address=ray_address)
    run_job(ServiceConfig(model=model, **served), source, target, answerer)
