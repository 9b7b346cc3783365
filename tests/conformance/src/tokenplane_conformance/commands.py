"""The commands that this distribution adds to `tokenplane`. The help loads them, so each imports its work late."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenplane import TokenplaneError, checks
from tokenplane_conformance.running.catalogue import DIMENSION_SECONDS, ENVELOPES
from tokenplane_engine.frontends.cli.options import Model, Revision, parse_pairs

_NAMES = "NAME or NAME:INDEX; or MODULE:CLASS or FILE.py:CLASS, if it is not installed."
BackendOptions = Annotated[list[str] | None, typer.Option(help="One of the backend's options.", metavar="NAME=VALUE")]


def conform(
    context: typer.Context,
    backend: Annotated[str | None, typer.Option(help=_NAMES, metavar="NAME")] = None,
    backend_option: BackendOptions = None,
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option(
            help="Run every test on so many chips, as one device.", min=1, metavar="N", rich_help_panel="Coverage"
        ),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write the JSON report.", metavar="FILE")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the matrix as one page.", metavar="FILE")] = None,
    junit: Annotated[
        Path | None, typer.Option(help="Write JUnit XML.", metavar="FILE", rich_help_panel="Reports")
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            help="Fail unless this feature set is native; with =fallback, at least that. "
            "With `envelope`, fail unless every size was tried.",
            metavar="FEATURE",
        ),
    ] = None,
    known_failures: Annotated[
        Path | None,
        typer.Option(
            help="Tests that may fail, one a line. It never raises a verdict.",
            metavar="FILE",
            rich_help_panel="Reports",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(help="For each test.", metavar="SECONDS", rich_help_panel="Running")] = 300,
    envelope: Annotated[
        str,
        typer.Option(
            help="How far each dimension goes. `small` suits an emulator.",
            metavar="whole|small",
            rich_help_panel="Coverage",
        ),
    ] = "whole",
    dimension_seconds: Annotated[
        float,
        typer.Option(
            help="For each dimension; at most a third of --timeout.", metavar="SECONDS", rich_help_panel="Coverage"
        ),
    ] = DIMENSION_SECONDS,
    seed: Annotated[
        int, typer.Option(help="Draw other data and schedules.", min=0, metavar="N", rich_help_panel="Coverage")
    ] = 0,
    stand_in: Annotated[
        str | None,
        typer.Option(
            help="Python that sets up an emulator or mock, if there is no device.",
            metavar="FILE",
            rich_help_panel="Running",
        ),
    ] = None,
    in_process: Annotated[
        bool,
        typer.Option(
            "--in-process", help="For a debugger. A crash or a hang then ends the run.", rich_help_panel="Running"
        ),
    ] = False,
    one_worker: Annotated[
        bool,
        typer.Option("--one-worker", help="Never share the envelope between two processes.", rich_help_panel="Running"),
    ] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Print the ids of the selected tests.")] = False,
    stored: Annotated[
        Path | None,
        typer.Option(
            "--open", help="Run nothing: show and judge this report.", metavar="FILE", rich_help_panel="Reports"
        ),
    ] = None,
) -> None:
    """Test a backend against the contract.

    Other arguments are pytest's: test ids or their folders, -k, -m, --deselect, -x, -v.

    Exits: 0 nothing failed, 1 failed, 2 bad usage, 3 no device, 4 --require not met, 5 nothing ran.
    """
    from tokenplane_conformance.running import conform as running
    from tokenplane_conformance.running.messages import Envelope, Target

    try:
        if list_only:
            raise typer.Exit(running.list_tests(context.args))
        if stored:
            for_a_run = (backend, backend_option, tensor_parallel_size, report, junit, known_failures, stand_in)
            is_alone = not any(for_a_run) and not context.args
            checks.require(is_alone, "--open runs nothing, so it takes only --html and --require")
            raise typer.Exit(running.reopen(stored, html_path=html, requirements=require or ()))
        checks.require(backend not in (None, "", "auto"), "give --backend NAME: `tokenplane backends` lists them")
        options = parse_pairs("--backend-option", backend_option)
        checks.require(envelope in ENVELOPES, f"--envelope is {' or '.join(ENVELOPES)}, not {envelope!r}")
        checks.require(dimension_seconds > 0, f"--dimension-seconds must be above 0, not {dimension_seconds}")
        reach = Envelope(name=envelope, seconds=dimension_seconds).within(timeout)
        target = Target(
            backend=str(backend),
            options=options,
            tensor_parallel_size=tensor_parallel_size,
            seed=seed,
            stand_in=stand_in,
            envelope=reach,
        )
        status = running.conform(
            target,
            context.args,
            report_path=report,
            html_path=html,
            junit_path=junit,
            requirements=require or (),
            known_failures_path=known_failures,
            timeout=timeout,
            in_process=in_process,
            one_worker=one_worker,
        )
    except TokenplaneError as error:  # Status 1 would read as a backend that failed.
        print("error:", error, file=sys.stderr)
        status = running.Exit.USAGE
    raise typer.Exit(status)


conform.context_settings = {"allow_extra_args": True, "ignore_unknown_options": True}  # type: ignore[attr-defined]


def compare(
    model: Model,
    backend: Annotated[str | None, typer.Option(help=_NAMES, metavar="NAME")] = None,
    against: Annotated[
        str, typer.Option(help="Test a backend, or a model family.", metavar="reference|transformers")
    ] = "reference",
    backend_option: BackendOptions = None,
    tensor_parallel_size: Annotated[
        int | None, typer.Option(help="Split the model over so many chips of the backend.", min=1, metavar="N")
    ] = None,
    revision: Revision = None,
    prompt: Annotated[str, typer.Option(help="The text to run.")] = (
        "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down the name of each"
    ),
    max_tokens: Annotated[int, typer.Option(help="The tokens to generate.", min=1)] = 3,
    quantization: Annotated[str | None, typer.Option(help="Round the weights.", metavar="int8|int4")] = None,
    kv_cache_dtype: Annotated[
        str | None, typer.Option(help="float16, bfloat16, float32 or int8.", metavar="DTYPE")
    ] = None,
    block_size: Annotated[int | None, typer.Option(help="Tokens in a block of the KV cache.")] = None,
) -> None:
    """Run a prompt beside the reference backend or transformers, and name the first layer that diverges."""
    from tokenplane_conformance.running.execution import load_backend
    from tokenplane_conformance.tools.comparison import compare_with_reference
    from tokenplane_conformance.tools.layer_comparison import compare_with_transformers

    settings: dict[str, Any] = {
        "backend_options": parse_pairs("--backend-option", backend_option),
        "tensor_parallel_size": tensor_parallel_size,
        "revision": revision,
        "max_tokens": max_tokens,
        "kv_cache_dtype": kv_cache_dtype,
        "block_size": block_size,
    }
    if against == "transformers":
        checks.require(quantization is None, "--against transformers compares float weights: leave --quantization out")
        comparison = compare_with_transformers(model, prompt, backend=load_backend(backend or "auto"), **settings)
    else:
        checks.require(against == "reference", f"--against is reference or transformers, not {against!r}")
        checks.require(backend, "give --backend NAME to test a backend, or --against transformers to test a family")
        tested = load_backend(str(backend))
        comparison = compare_with_reference(model, prompt, backend=tested, quantization=quantization, **settings)
    print(comparison)
    raise typer.Exit(comparison.divergence is not None)


def new_backend(
    name: Annotated[str, typer.Argument(help="The backend's name, such as acme.", show_default=False)],
    folder: Annotated[
        Path | None, typer.Option("--dir", help="A new or empty folder.", show_default="tokenplane-NAME")
    ] = None,
) -> None:
    """Write an installable backend that conforms at once, with fallbacks for its kernels."""
    from tokenplane_conformance.tools.scaffold import next_steps, write_scaffold

    print(next_steps(name, write_scaffold(name, folder)))
