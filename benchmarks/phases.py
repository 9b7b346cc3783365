"""Counts the barriers in a step on cpu, and the tasks in each phase. Nothing is timed, so any machine can count."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.models import open_model, title_of
from benchmarks.tables import table
from tokenplane_cpu.native import Program
from tokenplane_engine import LLM, SamplingParams

THREADS = 32

Step = list[tuple[str, list[int]]]
"""The kernels that ran, each with the number of tasks in each of its phases."""

# For each model: a title, the requests, and the tokens in and out of each.
_WORK = {
    "1.7B": [("Decode", 1, 64, 3), ("Decode, 8 requests", 8, 32, 3), ("Prefill of 512", 1, 512, 1)],
    "135M": [("Decode after 7,000", 1, 7000, 3)],
    "1B-A400M": [("Decode", 1, 64, 3), ("Prefill of 512", 1, 512, 1)],
}


def measure_phases() -> dict[str, Step]:
    found: dict[str, Step] = {}
    for size, work in _WORK.items():
        found |= _count_model(open_model(size).folder, title_of(size), work)
    return found


def _count_model(folder: Path, name: str, work: list[tuple[str, int, int, int]]) -> dict[str, Step]:
    rng, found = np.random.default_rng(0), {}
    with LLM(folder, backend="cpu", threads=THREADS, quantization="int4") as llm:
        for title, requests, tokens_in, tokens_out in work:
            prompts = rng.integers(1000, size=(requests, tokens_in)).tolist()
            params = SamplingParams(temperature=0, max_tokens=tokens_out, ignore_eos=True)
            found[f"{name}: {title}"] = last_step(llm, prompts, params)
    return found


def last_step(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> Step:
    """Generate, and return what ran from the last embedding on."""
    ran: Step = []
    with mock.patch.object(Program, "run", lambda program: ran.extend(program.run_and_count())):
        llm.generate(prompts, params)
    start = max(index for index, (kernel, _) in enumerate(ran) if kernel == "embedding")
    return ran[start:]


def barriers(step: Step) -> int:
    """Count the phases that end with a barrier. One of a single task runs on the calling thread, and needs none."""
    return sum(tasks > 1 for _, phases in step for tasks in phases)


def tables(found: dict[str, Any]) -> Iterator[str]:
    yield f"One step with {THREADS} threads and int4 weights. A kernel's row gives the tasks in each of its phases."
    columns = [_summary(step) for step in found.values()]
    titles = dict.fromkeys(title for column in columns for title in column)
    yield table(["", *found], ([title, *(column.get(title, "") for column in columns)] for title in titles))


def _summary(step: Step) -> dict[str, str]:
    # By kernel, and then by the phase's place in it.
    counts: dict[str, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for kernel, phases in step:
        for place, tasks in enumerate(phases):
            counts[kernel][place].add(tasks)
    serial = sum(phases.count(1) for _, phases in step)
    summary = {"Barriers": str(barriers(step)), "Phases of one task": str(serial)}
    for kernel, places in counts.items():
        summary[f"`{kernel}`"] = ", ".join(_span(tasks) for tasks in places.values())
    return summary


def _span(values: set[int]) -> str:
    return str(min(values)) if len(values) == 1 else f"{min(values)}-{max(values)}"
