"""The command's options, and the loop that reads what the user enters."""

import sys
from typing import Annotated, Any

import typer

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.cli.answering import Lora, System, note, open_generator
from tokenplane_engine.frontends.cli.chat.session import Session
from tokenplane_engine.frontends.cli.options import Model, engine_options, sampling_options
from tokenplane_engine.params import SamplingParams


@engine_options
@sampling_options
def chat(
    model: Model,
    settings: dict[str, Any],
    params: SamplingParams,
    system: System = None,
    lora: Lora = None,
    history: Annotated[
        bool, typer.Option(help="Keep what you type for later runs, in a private file.", envvar="TOKENPLANE_HISTORY")
    ] = True,
) -> None:
    """Talk with a model in the terminal.

    /help lists the chat's commands and keys. Ctrl-C stops an answer, and /bye or Ctrl-D leaves.
    """
    with open_generator(model, settings, lora) as llm:
        session = Session(llm, params, system=system, lora=lora)
        note(f"{model} on {llm.backend}. /help lists the commands, and /bye or Ctrl-D leaves.")
        if sys.stdin.isatty():
            _read_terminal(session, keep_history=history)
        else:
            _read_pipe(session)


def _read_terminal(session: Session, *, keep_history: bool) -> None:
    from tokenplane_engine.frontends.cli.chat.editor import open_editor

    editor = open_editor(keep_history=keep_history)
    while session.is_open:
        try:
            session.enter(editor.prompt())
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                note("[/bye or Ctrl-D leaves]")
        except EOFError:
            return


def _read_pipe(session: Session) -> None:
    """Take each line as a message or a command."""
    while session.is_open:
        try:
            line = input()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise TokenplaneError(f"standard input is not Unicode text ({error}): send it as UTF-8") from error
        session.enter(line.removeprefix("\ufeff"))
