"""The command's entry: its subcommands, and how failures reach the user."""

import importlib
import io
import logging
import os
import sys

import importlib_metadata
import typer

from tokenplane import TokenplaneError

COMMANDS = "tokenplane.commands"
"""The entry-point group through which other distributions add a command: a function that Typer can call."""

_MODULES = {
    "generate": "talk", "chat": "talk", "serve": "serve", "batch": "batch", "build": "build", "inspect": "build",
    "backends": "backends", "bench": "bench",
}  # fmt: skip

log = logging.getLogger("tokenplane")


def build_app(wanted: str | None) -> typer.Typer:
    """A command is imported only if it is the one `wanted`, or for the help."""
    app = typer.Typer(
        help="Run language models on any hardware that has a Tokenplane backend.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)  # Or Typer would take a lone command for the whole program.
    for name in [wanted] if wanted in _MODULES else _MODULES:
        app.command(name)(getattr(importlib.import_module(f"tokenplane_engine.cli.{_MODULES[name]}"), name))
    if wanted not in _MODULES:
        added = importlib_metadata.entry_points(group=COMMANDS)
        for point in added.select(name=wanted) or added:
            try:
                command = point.load()
                app.command(point.name, context_settings=getattr(command, "context_settings", None))(command)
            except Exception as error:
                log.warning("the command %s is broken: %s: %s", point.name, type(error).__name__, error)
    return app


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else "")(prog_name="tokenplane")
    except TokenplaneError as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:  # The reader has gone, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
