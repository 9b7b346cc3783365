"""`tokenplane generate`."""

import json
import sys
from typing import Annotated, Any

import typer

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.cli.answering import Lora, System, open_generator, printable, stream_answer
from tokenplane_engine.frontends.cli.options import Model, engine_options, sampling_options
from tokenplane_engine.params import SamplingParams


@engine_options
@sampling_options
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it from standard input.")],
    settings: dict[str, Any],
    params: SamplingParams,
    chat: Annotated[
        bool, typer.Option("--chat", help="Ask the prompt as a user's message, in the chat template.")
    ] = False,
    system: System = None,
    lora: Lora = None,
) -> None:
    """Stream a model's continuation of a prompt, or with --chat its answer."""
    if prompt == "-":
        prompt = _read_input()
    with open_generator(model, settings, lora) as llm:
        if chat or system or settings["chat_template"]:
            messages = [{"role": "user", "content": prompt}]
            if system is not None:
                messages.insert(0, {"role": "system", "content": system})
            stream_answer(llm, llm.chat_prompt(messages), params, lora, _show)
        else:
            stream_answer(llm, prompt, params, lora, _show)


def _show(text: str) -> None:
    """Print a piece of the output. A file or a pipe gets it exactly."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    print(printable(text) if is_terminal else text, end="", flush=True)


def _read_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise TokenplaneError(f"standard input is not Unicode text ({error}): send it as UTF-8") from error
