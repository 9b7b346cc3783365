"""The time from starting a process to its first token, from an engine folder, a checkpoint and a GGUF file."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.models import Model, quantization_of
from benchmarks.release import Release
from benchmarks.tables import table
from tokenplane_engine import build

_GGUF_TYPES = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}
_PEER = "llama-cpp-python"
_PEAK = 'next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))'
_OURS = """
from tokenplane_engine import LLM, SamplingParams
llm = LLM({model!r}, backend="cpu", threads={threads}, quantization={quantization!r})
llm.generate("Hello", SamplingParams(max_tokens=1))
"""
_THEIRS = """
from llama_cpp import Llama
llm = Llama({path!r}, n_threads={threads}, n_threads_batch={threads}, verbose=False)
llm("Hello", max_tokens=1)
"""


class _Start(NamedTuple):
    script: str
    python: Sequence[str] = (sys.executable,)
    environment: Mapping[str, str] = os.environ


def measure_start_up(
    model: Model,
    precisions: Sequence[str],
    threads: int,
    rounds: int,
    earlier: Release | None,
    gguf_file: Callable[[Model, str], Path],
) -> dict[str, Any]:
    """For each precision and kind of start, the `seconds` and the `peak_bytes` of each round."""
    found: dict[str, Any] = {"earlier": earlier and earlier.name, "starts": {}}
    for precision in precisions:
        quantization = quantization_of(precision)
        gguf = str(gguf_file(model, _GGUF_TYPES[precision]))
        checkpoint = _OURS.format(model=str(model.folder), threads=threads, quantization=quantization)
        with tempfile.TemporaryDirectory(dir=model.cache) as scratch:
            build(model.folder, engine := Path(scratch, "engine"), quantization=quantization, backend="cpu")
            starts = {
                "engine": _Start(_OURS.format(model=str(engine), threads=threads, quantization=None)),
                "peer": _Start(_THEIRS.format(path=gguf, threads=threads)),
                "gguf": _Start(_OURS.format(model=gguf, threads=threads, quantization=None)),
                "checkpoint": _Start(checkpoint),
            }
            if earlier:
                starts["earlier"] = _Start(checkpoint, earlier.python, earlier.environment)
            found["starts"][precision] = _take_turns(starts, rounds)
    return found


def tables(found: dict[str, Any]) -> Iterator[str]:
    earlier, by_precision = found["earlier"], found["starts"]
    titles = {
        "engine": "From an engine folder",
        "peer": f"{_PEER}, from GGUF",
        "gguf": "From the same GGUF file",
        "checkpoint": "From a checkpoint",
    }
    ratios = {f"Engine folder, over {_PEER}": ("engine", "peer")}
    if earlier:
        titles["earlier"] = f"{earlier}, from a checkpoint"
        ratios[f"Checkpoint, over {earlier}"] = ("checkpoint", "earlier")
    rows = [[title, *(_cell(starts[kind]) for starts in by_precision.values())] for kind, title in titles.items()]
    for title, kinds in ratios.items():
        rows.append([title, *(f"**{time_ratio(starts, *kinds):.2f}**" for starts in by_precision.values())])
    yield table(["Seconds to the first token, and peak resident memory", *by_precision], rows)


def time_ratio(starts: dict[str, Any], kind: str, over: str) -> float:
    """Return the ratio of the median times of two kinds of start, at one precision."""
    return float(median(starts[kind]["seconds"]) / median(starts[over]["seconds"]))


def _cell(start: dict[str, list[float]]) -> str:
    seconds = start["seconds"]
    return f"{median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f}), {max(start['peak_bytes']) / 1e6:,.0f} MB"


def _take_turns(starts: Mapping[str, _Start], rounds: int) -> dict[str, dict[str, list[float]]]:
    found: dict[str, dict[str, list[float]]] = {kind: {"seconds": [], "peak_bytes": []} for kind in starts}
    for _ in range(rounds):
        for kind, start in starts.items():
            # A run that is not counted fills the file cache, and leaves the bytecode that an install comes with.
            # In a virtual machine it also takes back memory from the host, which can cost more than the whole start.
            _run(start)
            seconds, peak = _run(start)
            found[kind]["seconds"].append(seconds)
            found[kind]["peak_bytes"].append(peak)
    return found


def _run(start: _Start) -> tuple[float, int]:
    """Return the seconds until the first token, and the peak resident bytes by then."""
    environment = {name: value for name, value in start.environment.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [*start.python, "-c", f"{start.script}print({_PEAK}, flush=True)"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        line = process.stdout.readline()
        seconds = time.perf_counter() - began
    if not line:
        raise RuntimeError(f"no token came from {start.script}")
    return seconds, int(line)
