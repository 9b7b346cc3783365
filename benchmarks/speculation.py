"""What speculation gains where guesses are right, and loses where they keep missing. Prefill is timed too."""

import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from tokenplane_engine import LLM, SamplingParams

_MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_PARAGRAPHS = (Path(__file__).parents[1] / "tests/data/passage.txt").read_text().split("\n\n")
_EDITS = [
    f"Correct the spelling mistakes in this text, and give the whole text again.\n\n{text.replace(' the ', ' teh ', 2)}"
    for text in sorted(_PARAGRAPHS, key=len)[-3:]
]
_QUESTIONS = [
    "Write a Python function that merges two sorted lists.",
    "Explain why the sky is blue.",
    "What is 17 times 24? Show your steps.",
]
_DRAFT = {"method": "draft", "model": _MODEL.format("135M")}


class Case(NamedTuple):
    title: str
    size: str
    speculative: dict[str, Any]
    messages: list[str]
    tokens: int
    target: float
    temperature: float = 0.0
    """A high one makes the output noise, which no guess meets."""


CASES = [
    Case("`ngram`, editing a text", "360M", {"method": "ngram"}, _EDITS, 200, 2.0),
    Case("`draft` by 135M, answering questions", "1.7B", _DRAFT, _QUESTIONS, 64, 1.3),
    Case("`draft` by 135M, always missing", "1.7B", _DRAFT, _QUESTIONS[:2], 96, 0.95, 5.0),
    Case("`ngram`, always missing", "135M", {"method": "ngram", "prompt_lookup_min": 1}, _EDITS * 2, 128, 0.95, 1.6),
]


def measure_speculation(threads: int) -> list[dict[str, Any]]:
    """Each message is answered once with speculation and once without, in turns. The answers must be equal."""
    return [_measure(case, threads) for case in CASES]


def _measure(case: Case, threads: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"backend": "cpu", "threads": threads, "enable_prefix_caching": False}
    seconds, tokens, model = {"plain": 0.0, "speculative": 0.0}, 0, _MODEL.format(case.size)
    with LLM(model, **settings) as plain, LLM(model, **settings, speculative=case.speculative) as fast:
        engines = [("plain", plain), ("speculative", fast)]
        for _, llm in engines:
            llm.generate("a a a a a", SamplingParams(max_tokens=6, ignore_eos=True))
        before = fast.stats()
        for index, message in enumerate(case.messages):
            params = SamplingParams(
                temperature=case.temperature, seed=index, max_tokens=case.tokens, ignore_eos=case.temperature > 0
            )
            answers = []
            for name, llm in engines[:: -1 if index % 2 else 1]:
                start = time.perf_counter()
                answers += llm.chat([{"role": "user", "content": message}], params)
                seconds[name] += time.perf_counter() - start
            if answers[0] != answers[1]:
                raise RuntimeError(f"speculation changed the answer to {message!r}")
            tokens += len(answers[0].outputs[0].token_ids)
        after = fast.stats()
    result = {
        "title": f"{case.size}, {case.title}",
        "target": case.target,
        "drafted": after.drafted_tokens - before.drafted_tokens,
        "accepted": after.accepted_tokens - before.accepted_tokens,
        **{name: tokens / total for name, total in seconds.items()},
    }
    print(f"  {result}", file=sys.stderr)
    return result
