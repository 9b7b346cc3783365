"""Times a workload on an engine that runs in a worker process."""

from statistics import median

import attrs
import numpy as np

from benchmarks.speed.process import Call
from tokenplane_engine.frontends.measure import Workload, counted_tokens, random_prompts


def time_worker(call: Call, workload: Workload, vocab_size: int, least_seconds: float) -> float:
    """Return tokens a second. A run of under `least_seconds` is only a warm-up, and more follow to fill that time."""
    rng = np.random.default_rng()
    seconds: list[float] = []
    while not seconds or sum(seconds) < least_seconds:
        if workload.decode_only:
            rng = np.random.default_rng(0)  # The same context each time, so that the engine fills it only once.
        prompts = random_prompts(workload, vocab_size, rng)
        seconds.append(call("seconds", workload=attrs.asdict(workload), prompts=prompts))
    return counted_tokens(workload) / median(seconds[1:] or seconds)
