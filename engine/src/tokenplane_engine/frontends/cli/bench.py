"""`tokenplane bench`."""

import json
import statistics
import sys
from typing import Annotated, Any

import numpy as np
import typer

from tokenplane import DeviceLostError, Peaks, TokenplaneError, checks
from tokenplane_engine.frontends import measure
from tokenplane_engine.frontends.cli.answering import open_generator
from tokenplane_engine.frontends.cli.options import Model, engine_options
from tokenplane_engine.llm import LLM, Internals


@engine_options
def bench(
    settings: dict[str, Any],
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    work: Annotated[
        list[str] | None,
        typer.Option(help=f"Only this workload: {', '.join(measure.WORKLOADS)}. May be repeated.", metavar="NAME"),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each workload is timed.", metavar="N")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure tokens a second, beside the device's read bandwidth and multiply-add peak from the same run."""
    for name in work or ():
        checks.require(name in measure.WORKLOADS, f"--work must be one of {', '.join(measure.WORKLOADS)}, not {name}")
    with open_generator(model, settings) as llm:
        report = {"model": model, **_run(llm, work or list(measure.WORKLOADS), rounds)}
    print(json.dumps(report, indent=2) if as_json else _render(report))


def _run(llm: LLM, names: list[str], rounds: int) -> dict[str, Any]:
    """Time each workload, with a measurement of the device's peaks in each round, and return the report."""
    rng = np.random.default_rng(0)
    vocabulary = Internals.of(llm).model.vocab_size
    rates: dict[str, list[float]] = {name: [] for name in names}
    skipped: dict[str, str] = {}
    peaks: list[Peaks] = []
    warm = measure.Workload(title="", prompt_tokens=1, output_tokens=1)
    measure.tokens_per_second(llm, warm, measure.random_prompts(warm, vocabulary, rng))
    for index in range(rounds):
        print(f"round {index + 1} of {rounds}", file=sys.stderr)
        if measured := llm.device.measure_peaks():
            peaks.append(measured)
        for name in list(rates):
            workload = measure.WORKLOADS[name]
            try:
                prompts = measure.random_prompts(workload, vocabulary, rng)
                rates[name].append(measure.tokens_per_second(llm, workload, prompts))
            except DeviceLostError:
                raise
            except TokenplaneError as error:
                skipped[name] = str(error)
                del rates[name]
    return _report(llm, rates, peaks) | {"skipped": skipped}


def _report(llm: LLM, rates: dict[str, list[float]], peaks: list[Peaks]) -> dict[str, Any]:
    """Summarise the rates, and give each as a share of the device's read bandwidth or multiply-add peak."""
    results = {
        name: {"tokens_per_second": statistics.median(values), "low": min(values), "high": max(values)}
        for name, values in rates.items()
    }
    # Each probe keeps its best pass. On a shared machine the limits drift, so they get a median, as the rates do.
    bandwidth = statistics.median(peak.read_bytes_per_second for peak in peaks) if peaks else None
    flops = statistics.median(peak.flops for peak in peaks) if peaks else None
    for name, result in results.items():
        workload = measure.WORKLOADS[name]
        key, limit = ("share_of_bandwidth", bandwidth) if workload.decode_only else ("share_of_peak", flops)
        if limit:
            result[key] = result["tokens_per_second"] * measure.cost_per_token(llm, workload) / limit
    capabilities = llm.device.capabilities
    return {
        "backend": llm.backend,
        "device": capabilities.device_name,
        "ran_on": capabilities.ran_on,
        "read_bytes_per_second": bandwidth,
        "flops": flops,
        "results": results,
    }


def _render(report: dict[str, Any]) -> str:
    lines = [f"{report['model']} on {report['backend']}: {report['device']} ({report['ran_on']})"]
    if report["flops"]:
        bandwidth, peak = report["read_bytes_per_second"] / 1e9, report["flops"] / 1e9
        lines.append(f"Measured limits: {bandwidth:.1f} GB/s read, {peak:.0f} GFLOP/s float32 multiply-add")
    for name, result in report["results"].items():
        line = f"{measure.WORKLOADS[name].title:30} {result['tokens_per_second']:8.1f} tokens/s"
        line += f"  ({result['low']:.1f} to {result['high']:.1f})"
        for key, limit in (("share_of_bandwidth", "read bandwidth"), ("share_of_peak", "the float32 peak")):
            if key in result:
                line += f"  {result[key]:.0%} of {limit}"
        lines.append(line)
    for name, reason in report["skipped"].items():
        lines.append(f"{measure.WORKLOADS[name].title:30} not run: {reason}")
    return "\n".join(lines)
