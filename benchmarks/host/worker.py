"""The process that holds one version's engine. Each line of its input asks for a round, and it answers in a line."""

import cProfile
import io
import json
import pstats
import sys
from pathlib import Path

import numpy as np

from benchmarks.host.backend import backend_over
from benchmarks.host.driver import Driver
from benchmarks.host.rows import ROWS
from benchmarks.host.workloads import Workload
from tokenplane_engine import LLM

# What an H100 has room for beside an 8B model. They are given, so that two versions' defaults do not matter.
_SETTINGS = {"block_size": 16, "num_blocks": 28_000, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
_PROFILE_LINES = 40


def main(sources: str, library: str, model: str, steps: str) -> None:
    for package in ("tokenplane", "tokenplane_engine", "tokenplane_cuda"):
        if not Path(found := str(sys.modules[package].__file__)).is_relative_to(sources):
            raise RuntimeError(f"{package} comes from {found}, and not from {sources}")
    driver = Driver(Path(library))
    random = np.random.default_rng(0)
    with LLM(model, backend=backend_over(driver), fallback=False, **_SETTINGS) as llm:
        # This meets nearly every token that the driver gives. Otherwise the first row would pay to fill text's caches.
        Workload(llm, driver, ROWS["greedy-256"], steps=64).run(random)
        workloads: dict[str, Workload] = {}
        for line in sys.stdin:
            action, name = line.split()
            if name not in workloads:
                workloads[name] = Workload(llm, driver, ROWS[name], int(steps))
                workloads[name].run(random)  # This compiles and traces its shapes.
            if action == "profile":
                print(json.dumps(_profile(workloads[name], random)), flush=True)
            else:
                print(json.dumps(_measure(workloads[name], random, ROWS[name].device_ms)), flush=True)


def _measure(workload: Workload, random: np.random.Generator, device_ms: float) -> dict[str, float]:
    """Means over the window's steps, so that work which only some steps do is counted."""
    first, *rest = workload.run(random)

    def per_step(field: str) -> float:
        return float(getattr(rest[-1], field) - getattr(first, field)) / len(rest)

    copied = {"uploaded": per_step("uploaded"), "downloaded": per_step("downloaded")}
    if device_ms:
        return {"busy": device_ms * 1e6 / per_step("device_start"), **copied}
    return {"host_ms": per_step("thread_time") / 1e6, "wall_ms": per_step("wall_time") / 1e6, **copied}


def _profile(workload: Workload, random: np.random.Generator) -> str:
    """The driver calls back on the engine's thread, which is where a profiler has to be started."""
    profile = cProfile.Profile()

    def on_step(step: int) -> None:
        if step == workload.window.start:
            profile.clear()
            profile.enable()
        elif step == workload.window.stop:
            profile.disable()

    workload.run(random, on_step)
    text = io.StringIO()
    stats = pstats.Stats(profile, stream=text).strip_dirs()
    for order in (pstats.SortKey.TIME, pstats.SortKey.CUMULATIVE):
        stats.sort_stats(order).print_stats(_PROFILE_LINES)
    return text.getvalue()


if __name__ == "__main__":
    main(*sys.argv[1:])
