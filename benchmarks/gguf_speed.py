"""Times Tokenplane and llama.cpp on the same GGUF file, beside Tokenplane's own format of about that size."""

import statistics
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import llama_cpp_peer
from tokenplane import BufferSpec, Purpose, hookimpl
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.frontends import measure
from tokenplane_engine.models.description import read_description

FILE_TYPES = {"Q4_K_M": "int4", "Q8_0": "int8"}
"""Each type of file, and the `quantization` that it is compared with."""
TARGET = 1.3
WORK = ("decode", "prefill")


class _WeightBytes:
    """An extension that adds up the sizes of the matrices."""

    contract_version = 2

    def __init__(self) -> None:
        self.total = 0

    @hookimpl(wrapper=True)
    def allocate(self, spec: BufferSpec):
        if spec.purpose in (Purpose.WEIGHT, Purpose.EMBEDDING):
            self.total += spec.nbytes
        return (yield)


def measure_gguf(folder: Path, cache: Path, threads: int, rounds: int) -> dict[str, Any]:
    """For each type of file: the bytes of the weights, and each engine's tokens a second in each round."""
    vocabulary, results = read_description(folder).vocab_size, {}
    for file_type, quantization in FILE_TYPES.items():
        path = llama_cpp_peer.gguf_file(folder, quantization, cache, file_type)
        sizes = {"file": _WeightBytes(), "own": _WeightBytes()}
        settings = {"backend": "cpu", "threads": threads, "max_model_len": 1024}
        with (
            LLM(path, extensions=[sizes["file"]], **settings) as from_file,
            LLM(folder, quantization=quantization, extensions=[sizes["own"]], **settings) as own,
        ):
            ours = {"file": from_file, "own": own}
            results[file_type] = {
                "bytes": {"stored": llama_cpp_peer.weight_bytes(path)} | {key: sizes[key].total for key in sizes},
                "rates": {work: _rates(ours, path, work, vocabulary, threads, rounds) for work in WORK},
            }
    return results


def _rates(
    ours: dict[str, LLM], path: Path, work: str, vocabulary: int, threads: int, rounds: int
) -> dict[str, list[float]]:
    workload, rng = measure.WORKLOADS[work], np.random.default_rng()
    with ExitStack() as stack:
        timers = {}
        for name, llm in ours.items():
            llm.generate([1], SamplingParams(max_tokens=2, ignore_eos=True))
            timers[name] = partial(measure.tokens_per_second, llm, workload)
        for name, flash in (("flash", True), ("plain", False)):
            peer = llama_cpp_peer.LlamaCpp(path, workload, threads, flash_attention=flash, unified=False)
            stack.enter_context(closing(peer)).warm_up()
            timers[name] = peer.tokens_per_second
        rates: dict[str, list[float]] = {name: [] for name in timers}
        for index in range(rounds):
            prompts = measure.random_prompts(workload, vocabulary, rng)
            for name in list(timers)[:: -1 if index % 2 else 1]:
                rates[name].append(timers[name](prompts))
    rates["llama.cpp"] = max(rates.pop("flash"), rates.pop("plain"), key=statistics.median)
    medians = {name: round(statistics.median(values), 1) for name, values in rates.items()}
    print(f"  {path.stem}, {work}: {medians}", file=sys.stderr)
    return rates
