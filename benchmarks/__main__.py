"""`make bench`: runs the benchmarks, and writes bench.json, bench.md and bench.png."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp_peer, overheads, report
from benchmarks.adapters import measure_adapters
from benchmarks.gguf_speed import measure_gguf
from benchmarks.host.comparison import measure_host
from benchmarks.models import MODELS, PRECISIONS, family_of, targets_of
from benchmarks.quality import measure_quality
from benchmarks.serving import find_llama_server, measure_serving
from benchmarks.sharing import measure_sharing
from benchmarks.speculation import measure_speculation
from benchmarks.speed import SpeedTest, best_peaks
from benchmarks.windows import measure_windows
from tokenplane import host_threads
from tokenplane_engine import LLM
from tokenplane_engine.checkpoints.source import find_model
from tokenplane_engine.frontends.measure import WORKLOADS

PARTS = ["speed", "quality", "gguf", "overheads", "adapters", "serving", "sharing", "windows", "speculation", "host"]
WHOLE = ("speed", "quality", "gguf")
"""The parts that run at every size."""
OWN_MODELS = ("speculation", "host")
"""The parts that have models of their own. The others run on the first SmolLM2."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M", "1B-A400M"], choices=MODELS)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--work", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host_threads())
    parser.add_argument("--out", type=Path, default=Path("reports"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {}
    speed_tests = {family_of(model): SpeedTest(arguments.threads, arguments.rounds) for model in MODELS.values()}

    def record(title: str, result: dict[str, Any]) -> None:
        results[title] = result
        (arguments.out / "bench.json").write_text(json.dumps({"version": 1, "results": results}, indent=2))

    models = [MODELS[size] for size in arguments.sizes]
    first_smollm = next((model for model in models if family_of(model) == "SmolLM2"), None)
    for model in models:
        parts = [
            part for part in arguments.parts if part not in OWN_MODELS and (model == first_smollm or part in WHOLE)
        ]
        if parts:
            print(model, file=sys.stderr)
            record(model, _run(model, parts, arguments, speed_tests[family_of(model)]))
    if "speculation" in arguments.parts:
        record("Speculation", {"speculation": measure_speculation(arguments.threads)})
    if "host" in arguments.parts:
        record("The host's time for a step on cuda", {"host": measure_host(arguments.rounds)})
    (arguments.out / "bench.md").write_text(report.markdown(results))
    if "speed" in arguments.parts:
        report.chart(results, arguments.out / "bench.png")
    print(report.markdown(results))


def _run(model: str, parts: list[str], arguments: argparse.Namespace, speed: SpeedTest) -> dict[str, Any]:
    folder, threads = find_model(model), arguments.threads
    cache = Path("build/bench") / model.split("/")[-1]
    cache.mkdir(parents=True, exist_ok=True)
    quantizations = {precision: None if precision == "16-bit" else precision for precision in arguments.precisions}
    result: dict[str, Any] = {}
    if "speed" in parts:
        result["speed"], peaks = {}, []
        for precision, quantization in quantizations.items():
            with LLM(folder, backend="cpu", threads=threads, quantization=quantization) as llm:
                peaks.append(llm.device.measure_peaks())
                result["device"] = llm.device.capabilities.device_name
                result["speed"][precision] = {
                    work: speed.run(llm, folder, cache, precision, work)
                    for work in targets_of(model)[precision]
                    if work in arguments.work
                }
        result["peaks"] = best_peaks(peaks)
    if "quality" in parts:
        result["quality"] = measure_quality(folder, cache, arguments.precisions, threads)
    if "gguf" in parts:
        result["gguf"] = measure_gguf(folder, cache, threads, arguments.rounds)
    if "adapters" in parts:
        result["adapters"] = measure_adapters(folder, cache, threads, arguments.rounds)
    if "serving" in parts:
        if not find_llama_server():
            print("  no llama-server is on PATH or named in LLAMA_SERVER, so it is left out", file=sys.stderr)
        result["serving"] = {
            precision: measure_serving(folder, cache, precision, threads, arguments.rounds)
            for precision in arguments.precisions
        }
    if "sharing" in parts:
        result["sharing"] = measure_sharing(folder, threads, arguments.rounds)
    if "windows" in parts:
        result["windows"] = measure_windows(folder, cache, threads)
    if "overheads" in parts:
        gguf = llama_cpp_peer.gguf_file(folder, "16-bit", cache)
        found = result["overheads"] = {"python": {}, "memory": {}, "engines": {}}
        for precision, quantization in quantizations.items():
            found["engines"][precision] = overheads.engine_start_up(model, quantization, cache, threads)
            found["memory"][precision] = overheads.peak_memory(model, quantization, threads)
            with LLM(folder, backend="cpu", threads=threads, quantization=quantization) as llm:
                found["python"][precision] = overheads.python_share(llm)
        with LLM(folder, backend="cpu", threads=threads) as llm:
            found["idle"], found["neighbour"] = overheads.idle_share(llm), overheads.busy_neighbour(llm, gguf, threads)
        found["scheduler"] = overheads.scheduler_cost(folder)
        found["start_up"] = overheads.start_up(model, gguf, threads)
    return result


main()
