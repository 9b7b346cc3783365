"""How long a small request waits beside a large one, and what the sharing costs in throughput."""

import sys
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from tokenplane_engine import LLM, SamplingParams

_TRIALS = 5
_WIDE = SamplingParams(n=128, max_tokens=2000, ignore_eos=True)
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)
_ENDLESS = SamplingParams(max_tokens=4000, temperature=0, ignore_eos=True)
_NEIGHBOURS = {"`n=128`": (32, _WIDE), "A prompt of 8,000 tokens": (8000, _ONE_TOKEN)}
"""The length of each large request's prompt, and its settings."""
_STREAM_SECONDS = 5.0

_random = np.random.default_rng(0)


def measure_sharing(folder: Path, threads: int, rounds: int) -> dict[str, Any]:
    with LLM(folder, backend="cpu", threads=threads) as llm:
        llm.generate([_prompt(8)] * 32, SamplingParams(max_tokens=4))
        result = {
            "neighbours": {title: _beside(llm, *request) for title, request in _NEIGHBOURS.items()},
            "stream_alone": _stream_rate(llm),
            "throughput": _throughput(llm, rounds),
        }
    print(f"  {result}", file=sys.stderr)
    return result


def _prompt(length: int) -> list[int]:
    return _random.integers(100, 10_000, length).tolist()


def _beside(llm: LLM, length: int, params: SamplingParams) -> dict[str, Any]:
    """Time one-token requests, and then a stream, while one large request runs."""
    large = llm.submit(_prompt(length), params)
    waits = []
    for _ in range(_TRIALS):
        _wait_into_a_step(llm)
        waits.append(_one_token(llm))
    stream = _stream_rate(llm)
    if large.done():
        raise RuntimeError("the large request ended before the small ones were timed")
    large.cancel()
    large.result()
    return {"steps": max(steps for steps, _ in waits), "seconds": median(wait for _, wait in waits), "stream": stream}


def _wait_into_a_step(llm: LLM) -> None:
    """Return at a random moment of the large request's work, and not always just as a step ends."""
    steps = llm.stats().steps
    while llm.stats().steps == steps:
        time.sleep(0.005)
    time.sleep(_random.uniform(0, 0.3))


def _one_token(llm: LLM) -> tuple[int, float]:
    """Return the steps and the seconds until the answer. The step under way counts, as does the request's own."""
    answered, steps_at_answer = threading.Event(), []

    def note() -> None:
        steps_at_answer.append(llm.stats().steps)
        answered.set()

    start, steps = time.perf_counter(), llm.stats().steps
    llm.submit(_prompt(32), _ONE_TOKEN, notify=note)
    answered.wait()
    return steps_at_answer[0] - steps, time.perf_counter() - start


def _stream_rate(llm: LLM) -> float:
    with llm.stream(_prompt(32), _ENDLESS) as stream:
        next(stream)
        start, tokens = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < _STREAM_SECONDS:
            tokens += len(next(stream).token_ids)
    return tokens / seconds


def _throughput(llm: LLM, rounds: int) -> dict[str, list[float]]:
    """Tokens a second for the same work as one call, which is served in order, and as requests that share."""
    lengths = np.linspace(32, 512, 48, dtype=int)
    params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True)

    def apart(prompts: list[list[int]]) -> None:
        for handle in [llm.submit(prompt, params) for prompt in prompts]:
            handle.result()

    ways = [("together", lambda prompts: llm.generate(prompts, params)), ("apart", apart)]
    rates: dict[str, list[float]] = {name: [] for name, _ in ways}
    for index in range(rounds):
        order = _random.permutation(lengths)
        for name, run in ways[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            run([_prompt(length) for length in order])
            rates[name].append(float(sum(order + params.max_tokens)) / (time.perf_counter() - start))
    return rates
