"""What the engine costs around its kernels: Python, scheduling, memory, idling and sharing a core."""

import gc
import os
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import llama_cpp_peer
from benchmarks.models import Model, quantization_of
from tokenplane_cpu.native import Program
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.frontends import measure

_STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
_MEMORY = """
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.frontends import measure
from tokenplane_engine.llm import Internals
llm = LLM({model!r}, backend="cpu", threads={threads}, quantization={quantization!r})
llm.generate([[1000 + request] * 128 for request in range(16)], SamplingParams(max_tokens=64, ignore_eos=True))
peak = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
cache = Internals.of(llm).engine.cache
print(peak, measure.weight_bytes(llm), cache.sizing.nbytes(16 * 192 // cache.block_size))
"""


def measure_overheads(model: Model, precisions: list[str], threads: int) -> dict[str, Any]:
    found: dict[str, Any] = {"python": {}, "memory": {}}
    for precision in precisions:
        quantization = quantization_of(precision)
        found["memory"][precision] = peak_memory(str(model.folder), quantization, threads)
        with LLM(model.folder, backend="cpu", threads=threads, quantization=quantization) as llm:
            found["python"][precision] = python_share(llm)
    gguf = llama_cpp_peer.gguf_file(model.folder, "16-bit", model.cache)
    with LLM(model.folder, backend="cpu", threads=threads) as llm:
        found["idle"], found["neighbour"] = idle_share(llm), busy_neighbour(llm, gguf, threads)
    found["scheduler"] = scheduler_cost(model.folder)
    return found


def python_share(llm: LLM) -> dict[str, float]:
    """The share of `generate`'s time, over 256 tokens of a story, that is outside the native calls."""
    native, run = 0.0, Program.run

    def timed(program: Program) -> None:
        nonlocal native
        start = time.perf_counter()
        run(program)
        native += time.perf_counter() - start

    def share(seed: int, **sampling: float) -> float:
        nonlocal native
        native, start = 0.0, time.perf_counter()
        llm.generate(opening, SamplingParams(max_tokens=256, ignore_eos=True, seed=seed, **sampling))
        return 1 - native / (time.perf_counter() - start)

    # All of it but the last token is whole cached pages, so that every step is a decode step.
    (told,) = llm.chat(_STORY, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
    opening = (told.prompt_token_ids + told.outputs[0].token_ids)[: 3 * llm.kv_cache.block_size + 1]
    with mock.patch.object(Program, "run", timed):
        return {
            "greedy": statistics.median(share(seed, temperature=0) for seed in range(3)),
            "top_p": statistics.median(share(seed, temperature=0.8, top_p=0.95) for seed in range(3)),
        }


def scheduler_cost(folder: Path) -> dict[int, float]:
    """Microseconds of host work a token, by queued requests. The native calls are skipped, so only it is left."""
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)

    def skip(program: Program) -> None:
        pass

    with LLM(folder, backend="cpu", trace="all") as llm, mock.patch.object(Program, "run", skip):

        def cost(queued: int) -> float:
            prompts = [[request + 100] * 32 for request in range(queued)]
            start = time.perf_counter()
            llm.generate(prompts, params)
            return (time.perf_counter() - start) / (16 * queued) * 1e6

        gc.freeze()  # Or each full collection would walk the peers' and the oracle's modules too.
        return {queued: statistics.median(cost(queued) for _ in range(5)) for queued in (100, 1000, 10_000)}


def peak_memory(model: str, quantization: str | None, threads: int) -> dict[str, int]:
    """The peak resident bytes of a process that loads the model and runs the batch workload."""
    script = _MEMORY.format(model=model, threads=threads, quantization=quantization)
    numbers = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    return dict(zip(("peak", "weights", "kv"), map(int, numbers), strict=True))


def idle_share(llm: LLM) -> float:
    """The share of one core that this process uses in the three seconds after a request."""
    llm.generate([1], SamplingParams(max_tokens=8))
    start = time.process_time()
    time.sleep(3)
    return (time.process_time() - start) / 3


def busy_neighbour(llm: LLM, gguf: Path, threads: int) -> dict[str, float]:
    """Decode speed while another process spins on one core, as a share of the speed without it."""
    workload = measure.Workload(title="", prompt_tokens=1, output_tokens=48, decode_only=True)
    spin = (
        f"import os; os.sched_setaffinity(0, {{{min(os.sched_getaffinity(0))}}}); print(flush=True)\nwhile True: pass"
    )
    with closing(llama_cpp_peer.LlamaCpp(gguf, workload, threads, flash_attention=True, unified=False)) as peer:

        def speeds() -> dict[str, float]:
            return {
                "Tokenplane": statistics.median(measure.tokens_per_second(llm, workload, [[5]]) for _ in range(3)),
                "llama.cpp": statistics.median(peer.tokens_per_second([[5]]) for _ in range(3)),
            }

        alone = speeds()
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as neighbour:
            try:
                neighbour.stdout.readline()
                return {engine: speed / alone[engine] for engine, speed in speeds().items()}
            finally:
                neighbour.kill()
