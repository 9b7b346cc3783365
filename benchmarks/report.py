"""The results as Markdown: a section for each processor, and then the targets apart."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from benchmarks import phases, start_up
from benchmarks.embeddings.report import embedding_tables
from benchmarks.goal import goal_list
from benchmarks.host.report import host_tables
from benchmarks.kv_quality import kv_quality_tables
from benchmarks.models import title_of
from benchmarks.results import Parts
from benchmarks.speed.report import speed_tables
from benchmarks.tables import spread, table
from benchmarks.targets import goals
from benchmarks.windows import WINDOW

_SERVING_PEERS = {"offline": "`LLM.generate`", "llama-server": "llama-server", "llama.cpp": "llama.cpp with no server"}


def markdown(processors: dict[str, Parts]) -> str:
    return "\n\n".join(block for name, parts in processors.items() for block in _section(name, parts)) + "\n"


def targets(processors: dict[str, Parts]) -> str:
    lists = [f"## Targets on {name}\n\n{goal_list(goals(name, parts))}\n" for name, parts in processors.items()]
    return "\n".join(lists)


def _section(processor: str, parts: Parts) -> Iterator[str]:
    yield f"## {processor}"
    yield from speed_tables(parts.get("speed", {}))
    for part, (title, tables) in _PARTS.items():
        for size, found in parts.get(part, {}).items():
            yield f"### {title}, {title_of(size)}" if size else f"### {title}"
            yield from tables(found)


def _quality(found: dict[str, Any]) -> Iterator[str]:
    def pair(cell: dict[str, Any], key: str, unit: float, form: str) -> list[str]:
        ours, theirs = cell["Tokenplane"][key], cell["llama.cpp"][key]
        return [f"{ours / unit:{form}}", f"{theirs / unit:{form}}", f"{ours / theirs:.2f}"]

    rows = ([name, *pair(cell, "kl", 1, ".2g"), *pair(cell, "bytes", 1e6, ".0f")] for name, cell in found.items())
    yield table(["Weights", "Mean KL", "llama.cpp's", "Ratio", "MB", "llama.cpp's", "Ratio"], rows)


def _overheads(found: dict[str, Any]) -> Iterator[str]:
    rows = [
        [f"Python's share of a step, {precision}", f"greedy {share['greedy']:.1%}, top-p {share['top_p']:.1%}"]
        for precision, share in found["python"].items()
    ]
    costs = ", ".join(f"{cost:.0f} µs at {int(queued):,}" for queued, cost in found["scheduler"].items())
    rows.append(["Host work a token, by queued requests", costs])
    rows += [[f"Peak memory, {name}", f"{memory['peak'] / 1e6:.0f} MB"] for name, memory in found["memory"].items()]
    rows.append(["An idle engine's use of a core", f"{found['idle']:.2%}"])
    kept = found["neighbour"]
    rows.append(
        ["Decode speed kept beside a busy core", f"{kept['Tokenplane']:.0%}; llama.cpp {kept['llama.cpp']:.0%}"]
    )
    yield table(["Overhead", "Measured"], rows)


def _adapters(found: dict[str, Any]) -> Iterator[str]:
    rows = (
        [engine, *map(spread, cell.values()), f"{median(cell['adapted']) / median(cell['base']):.0%}"]
        for engine, cell in found.items()
    )
    yield table(["16 requests, in tokens/s", "Base model", "16 adapters", "Kept"], rows)


def _serving(found: dict[str, Any]) -> Iterator[str]:
    rows = [
        [precision, work, spread(rates["served"]), title, spread(rates[peer]), _ratio(rates["served"], rates[peer])]
        for precision, result in found.items()
        for work, rates in result["rates"].items()
        for peer, title in _SERVING_PEERS.items()
        if peer in rates
    ]
    yield table(["Weights", "Work, in tokens/s", "`tokenplane serve`", "Beside", "Its rate", "Ratio"], rows)


def _sharing(found: dict[str, Any]) -> Iterator[str]:
    rows = (
        [
            title,
            f"**{cell['steps']}**",
            f"{cell['seconds']:.2f}",
            f"{cell['stream']:.1f} of {found['stream_alone']:.1f}",
        ]
        for title, cell in found["neighbours"].items()
    )
    yield table(["Beside", "Steps to a one-token answer", "Seconds", "A stream's tokens/s"], rows)
    apart, together = found["throughput"]["apart"], found["throughput"]["together"]
    row = ["48 prompts of 32 to 512 in, 32 out", spread(apart), spread(together), _ratio(apart, together)]
    yield table(["Work, in tokens/s", "As 48 requests", "As one call", "Ratio"], [row])


def _windows(found: dict[str, Any]) -> Iterator[str]:
    rows = (
        [f"{int(length):,}", f"{size / 1e6:.0f}", f"{full / 1e6:.0f}", f"{size / full:.2f}"]
        for (length, size), full in zip(found["windowed"].items(), found["full"].values(), strict=True)
    )
    yield table(["Tokens", f"MB with a window of {WINDOW}", "MB with full attention", "Ratio"], rows)


def _speculation(cases: list[dict[str, Any]]) -> Iterator[str]:
    rows = (
        [
            case["title"],
            *(spread([case[name]]) for name in ("plain", "speculative")),
            f"{case['accepted']} of {case['drafted']}",
            _ratio([case["speculative"]], [case["plain"]]),
        ]
        for case in cases
    )
    yield table(["Work, in output tokens/s", "Plain", "Speculative", "Drafts accepted", "Ratio"], rows)


def _ratio(ours: list[float], theirs: list[float]) -> str:
    return f"**{median(ours) / median(theirs):.2f}**"


_PARTS: dict[str, tuple[str, Callable[[Any], Iterator[str]]]] = {
    "start": ("Start-up", start_up.tables),
    "quality": ("Quality", _quality),
    "kv_quality": ("Quality of the KV cache", kv_quality_tables),
    "overheads": ("Overheads", _overheads),
    "adapters": ("Adapters", _adapters),
    "serving": ("Serving", _serving),
    "sharing": ("Sharing", _sharing),
    "windows": ("Sliding windows", _windows),
    "phases": ("Barriers and tasks", phases.tables),
    "speculation": ("Speculation", _speculation),
    "embeddings": ("Embeddings, all-MiniLM-L6-v2", embedding_tables),
    "host": ("The host's time for a step on cuda", host_tables),
}
