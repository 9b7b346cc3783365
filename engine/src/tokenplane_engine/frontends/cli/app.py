"""The entry point of the `tokenplane` command: its subcommands, its log, and how failures reach the user.

Heavy imports wait until the process's limits have been checked.
"""

import errno
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from tokenplane_engine.address_space import address_space_limit

if TYPE_CHECKING:
    import typer

COMMANDS = "tokenplane.commands"
"""The entry-point group through which other distributions add a command: a function that Typer can call."""

_MODULES = {
    "chat": "chat.command", "generate": "generate", "serve": "serve", "batch": "batch", "build": "build",
    "inspect": "inspecting", "backends": "backends", "bench": "bench",
}  # fmt: skip
_LEAST_ADDRESS_SPACE = 384 << 20
"""Enough to load NumPy, the other libraries and a tokenizer, some of which end the process if they cannot."""
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger("tokenplane")


def build_app(wanted: str | None) -> "typer.Typer":
    """Make the Typer application. If `wanted` names a command, only that one is imported, which starts faster."""
    import typer

    from tokenplane_engine.frontends.cli.help_page import PlainGroup

    app = typer.Typer(
        cls=PlainGroup,
        help="Run language models on any hardware that has a Tokenplane backend.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def show_version(is_asked: bool) -> None:
        if is_asked:
            _print_version()
            raise typer.Exit

    @app.callback()
    def program(
        version: Annotated[
            bool, typer.Option("--version", help="Show the version and exit.", callback=show_version, is_eager=True)
        ] = False,
    ) -> None:
        pass

    if wanted in _MODULES:
        _add_own_command(app, wanted)
        return app
    for name in _MODULES:
        _add_own_command(app, name)
    _add_installed_commands(app, wanted)
    return app


def _add_own_command(app: "typer.Typer", name: str) -> None:
    module = importlib.import_module(f"tokenplane_engine.frontends.cli.{_MODULES[name]}")
    _add_command(app, name, getattr(module, name))


def _add_command(app: "typer.Typer", name: str, command: Callable[..., Any]) -> None:
    from tokenplane_engine.frontends.cli.help_page import PlainCommand

    app.command(name, cls=PlainCommand, context_settings=getattr(command, "context_settings", None))(command)


def _add_installed_commands(app: "typer.Typer", wanted: str | None) -> None:
    """Add the command `wanted` from another distribution, or all such commands if none has that name."""
    import importlib_metadata

    installed = importlib_metadata.entry_points(group=COMMANDS)
    for point in installed.select(name=wanted) or installed:
        try:
            _add_command(app, point.name, point.load())
        except Exception as error:
            log.warning("the command %s is broken: %s: %s", point.name, type(error).__name__, error)


def main() -> None:
    try:
        if sys.argv[1:2] == ["--version"]:  # Answered before Typer, NumPy or any command is imported.
            _print_version()
        else:
            _run()
    except BrokenPipeError:  # The reader has gone, as `head` does.
        _discard_output()
        sys.exit(1)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        _discard_output()
        _fail(f"cannot write to {error.filename or 'standard output'}: {error.strerror}")


def _print_version() -> None:
    from importlib.metadata import version

    print("tokenplane", version("tokenplane-engine"), flush=True)


def _log_to_stderr() -> None:
    """Show warnings, and the commit of each hub model that opens."""
    warnings = logging.StreamHandler()
    warnings.setFormatter(logging.Formatter("warning: %(message)s"))
    log.addHandler(warnings)
    log.propagate = False

    commit_log = logging.getLogger("tokenplane.commit")
    commit_log.addHandler(logging.StreamHandler())
    commit_log.setLevel(logging.INFO)
    commit_log.propagate = False


def _run() -> None:
    _fit_address_space()
    from tokenplane import TokenplaneError
    from tokenplane_engine.runtime.memory_errors import explaining_memory_errors

    _log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explaining_memory_errors():
            build_app(sys.argv[1] if len(sys.argv) > 1 else "")(prog_name="tokenplane")
    except TokenplaneError as error:
        _fail(str(error))
    finally:
        if sys.stdout:
            sys.stdout.flush()  # A failure that is left for the interpreter's exit cannot be caught.


def _fit_address_space() -> None:
    """Under `ulimit -v`, refuse a limit that is too low to start, and keep NumPy's reservations small."""
    limit = address_space_limit()
    if limit is None:
        return
    if limit < _LEAST_ADDRESS_SPACE:
        _fail(f"too little memory: the address space is limited to {limit >> 20} MiB: raise `ulimit -v`")
    # NumPy's BLAS reserves tens of megabytes for each core as it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _discard_output() -> None:
    """Drop what standard output has not taken, which the interpreter would try to write again at its exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> NoReturn:
    print("error:", " ".join(message.split()), file=sys.stderr)
    sys.exit(1)
