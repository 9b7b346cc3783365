"""Times every engine on every workload, interleaved, each peer at its best setting."""

import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ctranslate2_peer, llama_cpp_peer
from tokenplane import Peaks
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.frontends import measure
from tokenplane_engine.frontends.measure import WORKLOADS, Workload
from tokenplane_engine.models.description import read_description

# The peers' settings that came this close to their engine's best in a trial are the ones that are timed.
_CONTENDER = 0.93

Key = tuple[str, str]
"""An engine and a setting."""


class SpeedTest:
    """The trial is held once for each precision and workload, on the first model that it runs."""

    def __init__(self, threads: int, rounds: int) -> None:
        self._threads = threads
        self._rounds = rounds
        self._losers: dict[tuple[str, str], set[Key]] = {}

    def run(self, llm: LLM, folder: Path, cache: Path, precision: str, work: str) -> dict[str, Any]:
        """By engine: tokens a second in each round, at the setting that gave it the best median."""
        workload, rng, vocabulary = WORKLOADS[work], np.random.default_rng(), read_description(folder).vocab_size
        prompts = measure.random_prompts(workload, vocabulary, rng)
        with ExitStack() as stack:
            timers: dict[Key, Callable[[list[list[int]]], float]] = {}
            for key, make in _peers(folder, cache, precision, workload, self._threads):
                if key not in self._losers.get((precision, work), ()):
                    peer = stack.enter_context(closing(make()))
                    peer.warm_up()
                    timers[key] = peer.tokens_per_second
            if (precision, work) not in self._losers:
                self._losers[precision, work] = _losers(timers, prompts)
            timers = {key: timer for key, timer in timers.items() if key not in self._losers[precision, work]}
            llm.generate([1], SamplingParams(max_tokens=2, ignore_eos=True))
            timers["Tokenplane", ""] = partial(measure.tokens_per_second, llm, workload)
            rates: dict[Key, list[float]] = {key: [] for key in timers}
            for index in range(self._rounds):
                if not workload.decode_only:
                    prompts = measure.random_prompts(workload, vocabulary, rng)
                for key in list(rates)[:: -1 if index % 2 else 1]:
                    rates[key].append(timers[key](prompts))
        ranked = sorted(rates, key=lambda key: statistics.median(rates[key]))
        best = {engine: {"setting": setting, "rates": rates[engine, setting]} for engine, setting in ranked}
        medians = {engine: round(statistics.median(entry["rates"]), 1) for engine, entry in best.items()}
        print(f"  {precision}, {work}: {medians}", file=sys.stderr)
        return best


def _losers(timers: dict[Key, Callable[[list[list[int]]], float]], prompts: list[list[int]]) -> set[Key]:
    engines = [engine for engine, _ in timers]
    trial = {key: 0.0 for key in timers if engines.count(key[0]) > 1}
    for key in list(trial) * 2:  # The better of two runs counts, so that one slow moment does not drop a good setting.
        trial[key] = max(trial[key], timers[key](prompts))
    return {
        key for key in trial if any(trial[key] < _CONTENDER * trial[other] for other in trial if other[0] == key[0])
    }


def best_peaks(peaks: list[Peaks]) -> dict[str, float]:
    return {
        "read_bytes_per_second": max(peak.read_bytes_per_second for peak in peaks),
        "flops": max(peak.flops for peak in peaks),
    }


def _peers(
    folder: Path, cache: Path, precision: str, workload: Workload, threads: int
) -> Iterator[tuple[Key, Callable[[], Any]]]:
    batched = workload.requests > 1
    for format in llama_cpp_peer.FORMATS[precision]:
        path = llama_cpp_peer.gguf_file(folder, precision, cache, format)
        for flash, unified in [(True, False), (False, False), (True, True)][: 2 + batched]:
            setting = f"{format}, flash attention {'on' if flash else 'off'}" + ", unified KV" * unified
            yield (
                ("llama.cpp", setting),
                partial(llama_cpp_peer.LlamaCpp, path, workload, threads, flash_attention=flash, unified=unified),
            )
    if precision in ctranslate2_peer.COMPUTE_TYPES and ctranslate2_peer.can_run(folder):
        path = ctranslate2_peer.converted(folder, cache)
        for replicas in {1, threads if batched else 1}:
            peer = partial(
                ctranslate2_peer.CTranslate2, path, workload, threads, precision=precision, replicas=replicas
            )
            yield ("CTranslate2", f"replicas: {replicas}"), peer
