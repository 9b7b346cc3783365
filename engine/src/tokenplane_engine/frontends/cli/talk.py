"""`tokenplane generate` and `tokenplane chat`. The answer goes to standard output, all else to standard error."""

import contextlib
import json
import sys
import time
from typing import Annotated, Any

import typer

from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.adapters.peft import largest_rank
from tokenplane_engine.frontends.cli.options import Model, engine_options, sampling_options
from tokenplane_engine.llm import LLM
from tokenplane_engine.outputs import Stats
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.text.prompts import PromptLike

System = Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")]
Lora = Annotated[str | None, typer.Option(help="A PEFT adapter: a hub name, or a folder.", metavar="ADAPTER")]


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
    with _open(model, settings, lora) as llm:
        if chat or system or settings["chat_template"]:
            messages = [*_system(system), {"role": "user", "content": prompt}]
            _answer(llm, llm.chat_prompt(messages), params, lora)
        else:
            _answer(llm, prompt, params, lora)


@engine_options
@sampling_options
def chat(
    model: Model, settings: dict[str, Any], params: SamplingParams, system: System = None, lora: Lora = None
) -> None:
    """Talk with a model. Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D leaves."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    with _open(model, settings, lora) as llm:
        llm.chat_prompt([{"role": "user", "content": "?"}])  # A model with no template is refused before any typing.
        _note(f"{model} on {llm.backend}. /clear starts again, and /exit or Ctrl-D leaves.")
        messages = _system(system)
        while (line := _read_line(interactive)) not in (None, "/exit"):
            if line == "/clear":
                messages = _system(system)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = _answer(llm, llm.chat_prompt(asked), params, lora)
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    _note("[stopped]")
                except InvalidInputError as error:
                    _note(f"error: {error} (/clear forgets the conversation)")


def _open(model: str, settings: dict[str, Any], lora: str | None) -> LLM:
    """Open the model, with room for the adapter if there is one."""
    if lora and not settings["max_lora_rank"]:
        settings = settings | {"max_lora_rank": largest_rank(lora)}
    return LLM(model, **settings)


def _answer(llm: LLM, prompt: PromptLike, params: SamplingParams, lora: str | None) -> str:
    """Stream one answer, or the best beam, then say how fast it came."""
    before = llm.stats()
    start = time.perf_counter()
    handle = llm.submit(prompt, params, lora=lora)
    times = []
    try:
        for piece in handle:
            times.append(time.perf_counter())
            if piece.index == 0:
                print(piece.text, end="", flush=True)
    finally:
        handle.cancel()
        print(flush=True)
    output = handle.result().outputs[0]
    count = len(output.token_ids)
    first_token_seconds = times[0] - start
    came_at_once = count == 1 or bool(beam_widths(params))
    rate = count / first_token_seconds if came_at_once else (count - 1) / (times[-1] - times[0])
    _note(
        f"[{llm.backend}: {len(handle.prompt_token_ids)} prompt tokens in {first_token_seconds:.2f} s, "
        f"{_acceptance(before, llm.stats())}{count} new tokens ({output.finish_reason}) at {rate:.1f} tokens/s]"
    )
    return output.text


def _acceptance(before: Stats, after: Stats) -> str:
    """Say how many draft tokens were accepted in between, if any were drafted."""
    drafted = after.drafted_tokens - before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    return f"{accepted} of {drafted} draft tokens accepted, " if drafted else ""


def _system(text: str | None) -> list[dict[str, str]]:
    return [] if text is None else [{"role": "system", "content": text}]


def _read_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise TokenplaneError(f"standard input is not Unicode text ({error}): send it as UTF-8") from error


def _read_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise TokenplaneError(f"standard input is not Unicode text ({error}): send it as UTF-8") from error


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
