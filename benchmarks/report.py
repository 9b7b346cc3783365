"""The results as Markdown tables and as a chart."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import gguf_speed
from benchmarks.host.report import host_tables
from benchmarks.models import targets_of
from benchmarks.sharing import TARGET_STEPS
from benchmarks.tables import table
from benchmarks.windows import WINDOW
from tokenplane_engine.frontends.measure import WORKLOADS

_ENGINES = ("Tokenplane", "llama.cpp", "CTranslate2")
_SERVING = [
    ("offline", "Offline", 0.9),
    ("llama-server", "llama-server", 1.5),
    ("llama.cpp", "llama.cpp, no server", 1.5),
]
_COLOURS = {"16-bit": "#1f5fa8", "int8": "#2a9d8f", "int4": "#e08e2b"}

Results = dict[str, dict[str, Any]]


def ratio(cell: dict[str, Any]) -> float:
    """Our median over the faster peer's."""
    medians = {engine: median(entry["rates"]) for engine, entry in cell.items()}
    return medians.pop("Tokenplane") / max(medians.values())


def markdown(results: Results) -> str:
    return "\n\n".join(part for model, result in results.items() for part in _sections(model, result)) + "\n"


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    timed = {model: result["speed"] for model, result in results.items() if "speed" in result}
    figure = Figure(figsize=(3.4 + 3.2 * len(timed), 4), layout="constrained")
    panels = figure.subplots(1, len(timed), sharex=True, squeeze=False)[0]
    previous_labels: list[str] = []
    for axes, (model, speed) in zip(panels, timed.items(), strict=True):
        cells = [(precision, work) for precision in speed for work in speed[precision]]
        labels = [f"{precision}: {WORKLOADS[work].title}" for precision, work in cells]
        ratios = [ratio(speed[precision][work]) for precision, work in cells]
        axes.barh(labels, ratios, color=[_COLOURS[precision] for precision, _ in cells])
        for label, value in zip(labels, ratios, strict=True):
            axes.text(0.05, label, f"{value:.2f}", color="white", va="center", fontsize=9)
        targets = [targets_of(model)[precision][work] for precision, work in cells]
        axes.scatter(targets, labels, marker="|", s=200, color="black")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.invert_yaxis()
        axes.set_title(model.split("/")[-1], fontsize=10)
        axes.tick_params(left=False, labelleft=labels != previous_labels)
        previous_labels = labels
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.supxlabel("Speed over the faster of llama.cpp and CTranslate2. A black mark is the target.", fontsize=10)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _sections(model: str, result: dict[str, Any]) -> Iterator[str]:
    yield f"### {model.split('/')[-1]}"
    if speed := result.get("speed"):
        peaks = result["peaks"]
        yield (
            f"{result['device']}. Measured limits: {peaks['read_bytes_per_second'] / 1e9:.1f} GB/s read, "
            f"{peaks['flops'] / 1e9:.0f} GFLOP/s."
        )
        engines = [name for name in _ENGINES if any(name in cell for row in speed.values() for cell in row.values())]
        rows = (
            [
                precision,
                WORKLOADS[work].title,
                *(_spread(cell[engine]["rates"]) if engine in cell else "" for engine in engines),
                *_against(ratio(cell), targets_of(model)[precision][work]),
            ]
            for precision in speed
            for work, cell in speed[precision].items()
        )
        yield table(["Weights", "Work, in tokens/s", *engines, "Ratio", "Target"], rows)
    if quality := result.get("quality"):
        rows = (
            [precision, *_pair(cell, "kl", 1, ".2g"), *_pair(cell, "bytes", 1e6, ".0f")]
            for precision, cell in quality.items()
        )
        yield table(["Weights", "Mean KL", "llama.cpp's", "Ratio", "MB", "llama.cpp's", "Ratio"], rows)
    if files := result.get("gguf"):
        yield from _gguf(files)
    if overheads := result.get("overheads"):
        yield table(["Overhead", "Measured", "Target"], _overheads(overheads))
    if adapters := result.get("adapters"):
        rows = (
            [engine, *map(_spread, cell.values()), f"{median(cell['adapted']) / median(cell['base']):.0%}"]
            for engine, cell in adapters.items()
        )
        yield table(["16 requests, in tokens/s", "Base model", "16 adapters", "Kept"], rows)
    if serving := result.get("serving"):
        rows = [(precision, *item) for precision, found in serving.items() for item in found["rates"].items()]
        for engine, title, target in _SERVING:
            cells = [
                [
                    precision,
                    work,
                    *(_spread(rates[name]) for name in ("served", engine)),
                    *_against(median(rates["served"]) / median(rates[engine]), target),
                ]
                for precision, work, rates in rows
                if engine in rates
            ]
            if cells:
                yield table(["Weights", "Work, in tokens/s", "Served", title, "Ratio", "Target"], cells)
    if sharing := result.get("sharing"):
        yield from _sharing(sharing)
    if windows := result.get("windows"):
        rows = (
            [f"{length:,}", f"{size / 1e6:.0f}", f"{full / 1e6:.0f}", f"{size / full:.2f}"]
            for (length, size), full in zip(windows["windowed"].items(), windows["full"].values(), strict=True)
        )
        yield table(["Tokens", f"MB with a window of {WINDOW}", "MB with full attention", "Ratio"], rows)
    if host := result.get("host"):
        yield from host_tables(host)
    if cases := result.get("speculation"):
        rows = (
            [
                case["title"],
                *(_spread([case[name]]) for name in ("plain", "speculative")),
                f"{case['accepted']} of {case['drafted']}",
                *_against(case["speculative"] / case["plain"], case["target"]),
            ]
            for case in cases
        )
        yield table(["Work, in output tokens/s", "Plain", "Speculative", "Drafts accepted", "Ratio", "Target"], rows)


def _gguf(files: dict[str, Any]) -> Iterator[str]:
    rows = []
    for file_type, found in files.items():
        for work, rates in found["rates"].items():
            ours, own, peer = (median(rates[name]) for name in ("file", "own", "llama.cpp"))
            spreads = [_spread(rates[name]) for name in ("file", "llama.cpp")]
            beside_own = [_spread(rates["own"]), f"{ours / own:.2f}"]
            rows.append(
                [file_type, WORKLOADS[work].title, *spreads, *_against(ours / peer, gguf_speed.TARGET), *beside_own]
            )
    headings = ["File", "Work, in tokens/s", "Tokenplane", "llama.cpp", "Ratio", "Target", "Our int4 or int8", "Ratio"]
    yield table(headings, rows)
    sizes = (
        [file_type, *(f"{found['bytes'][key] / 1e6:.0f}" for key in ("stored", "file", "own"))]
        for file_type, found in files.items()
    )
    yield table(["File", "MB of tensors", "MB in Tokenplane's memory", "MB of our int4 or int8"], sizes)


def _sharing(found: dict[str, Any]) -> Iterator[str]:
    rows = (
        [
            title,
            f"**{cell['steps']}**",
            f"{TARGET_STEPS}" + (" (missed)" if cell["steps"] > TARGET_STEPS else ""),
            f"{cell['seconds']:.2f}",
            f"{cell['stream']:.1f} of {found['stream_alone']:.1f}",
        ]
        for title, cell in found["neighbours"].items()
    )
    yield table(["Beside", "Steps to a one-token answer", "Target", "Seconds", "A stream's tokens/s"], rows)
    apart, together = found["throughput"]["apart"], found["throughput"]["together"]
    row = ["48 prompts of 32 to 512 in, 32 out", _spread(apart), _spread(together)]
    row += _against(median(apart) / median(together), 0.95)
    yield table(["Work, in tokens/s", "As 48 requests", "As one call", "Ratio", "Target"], [row])


def _against(value: float, target: float) -> list[str]:
    return [f"**{value:.2f}**", f"{target}" + (" (missed)" if value < target else "")]


def _overheads(found: dict[str, Any]) -> Iterator[list[str]]:
    for precision, share in found["python"].items():
        yield [
            f"Python's share of a step, {precision}",
            f"greedy {share['greedy']:.1%}, top-p {share['top_p']:.1%}",
            "under 3%",
        ]
    costs = ", ".join(f"{cost:.0f} µs at {int(queued):,}" for queued, cost in found["scheduler"].items())
    yield ["Host work a token, by queued requests", costs, "flat"]
    ours, theirs = map(median, found["start_up"].values())
    yield [
        "Process start to first token",
        f"{ours:.2f} s; llama-cpp-python {theirs:.2f} s; ratio {ours / theirs:.2f}",
        "1.5 or less",
    ]
    for precision, times in found["engines"].items():
        engine, source = median(times["engine"]), median(times["source"])
        measured = f"{engine:.2f} s; its source {source:.2f} s; ratio {engine / source:.2f}"
        yield [f"The same from a built engine, {precision}", measured, "under 1"]
    for precision, memory in found["memory"].items():
        allowed = 1.25 * memory["weights"] + memory["kv"] + 150e6
        yield [f"Peak memory, {precision}", f"{memory['peak'] / 1e6:.0f} MB", f"{allowed / 1e6:.0f} MB or less"]
    yield ["An idle engine's use of a core", f"{found['idle']:.2%}", "none"]
    kept = found["neighbour"]
    yield [
        "Decode speed kept beside a busy core",
        f"{kept['Tokenplane']:.0%}; llama.cpp {kept['llama.cpp']:.0%}",
        "no collapse",
    ]


def _spread(rates: list[float]) -> str:
    digits = 1 if median(rates) < 100 else 0
    spread = f" ({min(rates):.{digits}f}-{max(rates):.{digits}f})" if len(rates) > 1 else ""
    return f"{median(rates):.{digits}f}{spread}"


def _pair(cell: dict[str, Any], key: str, unit: float, form: str) -> list[str]:
    ours, theirs = cell["Tokenplane"][key], cell["llama.cpp"][key]
    return [f"{ours / unit:{form}}", f"{theirs / unit:{form}}", f"{ours / theirs:.2f}"]
