"""Opens a model and streams its answers. An answer goes to standard output, and all else to standard error."""

import re
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tokenplane import UnsupportedError
from tokenplane_engine.adapters.peft import largest_rank
from tokenplane_engine.llm import LLM
from tokenplane_engine.outputs import RequestOutput, Stats
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.text.prompts import PromptLike

System = Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")]
Lora = Annotated[str | None, typer.Option(help="A PEFT adapter: a hub name, or a folder.", metavar="ADAPTER")]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Any but the tab and the line feed. Every escape code starts with one, however it is split between tokens."""
_POOLING_USES = {
    "embed": ("an embedding model", "llm.embed", "/v1/embeddings"),
    "score": ("a cross-encoder", "llm.score", "/v1/rerank"),
}


def open_generator(model: str, settings: dict[str, Any], lora: str | None = None) -> LLM:
    """Open a model that generates text, with room for the adapter if there is one."""
    if lora and not settings["max_lora_rank"]:
        settings = settings | {"max_lora_rank": largest_rank(lora)}
    llm = LLM(model, **settings)
    if llm.task != "generate":
        llm.close()
        kind, method, route = _POOLING_USES[llm.task]
        raise UnsupportedError(
            f"{model} is {kind}, and does not generate text: use it through {method}, or {route} of `tokenplane serve`"
        )
    return llm


def stream_answer(
    llm: LLM, prompt: PromptLike, params: SamplingParams, lora: str | None, show: Callable[[str], None]
) -> RequestOutput:
    """Pass each piece of one answer, or of the best beam, to `show`. Then say how fast it came."""
    before = llm.stats()
    start = time.perf_counter()
    handle = llm.submit(prompt, params, lora=lora)
    times = []
    try:
        for piece in handle:
            times.append(time.perf_counter())
            if piece.index == 0:
                show(piece.text)
    finally:
        handle.cancel()
        print(flush=True)
    result = handle.result()
    output = result.outputs[0]
    count = len(output.token_ids)
    first_token_seconds = times[0] - start
    came_at_once = count == 1 or bool(beam_widths(params))
    rate = count / first_token_seconds if came_at_once else (count - 1) / (times[-1] - times[0])
    note(
        f"[{llm.backend}: {len(handle.prompt_token_ids)} prompt tokens in {first_token_seconds:.2f} s, "
        f"{_acceptance(before, llm.stats())}{count} new tokens ({output.finish_reason}) at {rate:.1f} tokens/s]"
    )
    return result


def _acceptance(before: Stats, after: Stats) -> str:
    """Say how many draft tokens were accepted in between, if any were drafted."""
    drafted = after.drafted_tokens - before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    return f"{accepted} of {drafted} draft tokens accepted, " if drafted else ""


def printable(text: str) -> str:
    """Return a text that a terminal shows and cannot obey: control characters are spelled out, as in `\\x1b`."""
    text = text.replace("\r", "")  # Most are half of a line's end, which needs no mark.
    return _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def note(text: str) -> None:
    """Tell the user something that is no part of an answer."""
    print(printable(text), file=sys.stderr, flush=True)
