"""What the project aims for, set against one processor's results."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from benchmarks.embeddings.report import embedding_goals
from benchmarks.goal import Goal, at_least, at_most
from benchmarks.host.report import host_goals
from benchmarks.release import RELEASE
from benchmarks.results import Parts
from benchmarks.speed.rows import Row, rows_of
from benchmarks.speed.work import GGUF, WORK
from benchmarks.start_up import time_ratio

_INSTALLED_PEERS = ("llama.cpp", "CTranslate2")
_LEAD = 1.3
_SMOLLM2_LEADS = {
    ("16-bit", "prefill"): 1.15,
    ("int8", "decode"): 1.4,
    ("int8", "prefill"): 1.1,
    ("int4", "decode"): 1.5,
}
"""The leads over the installed peers that differ from `_LEAD`."""


def goals(processor: str, parts: Parts) -> Iterator[Goal]:
    yield from _speed(processor, rows_of(parts.get("speed", {})))
    for part, goals_of in _PARTS.items():
        for size, found in parts.get(part, {}).items():
            for goal in goals_of(found):
                yield goal._replace(title=f"{size}: {goal.title}") if size else goal


def _speed(processor: str, rows: list[Row]) -> Iterator[Goal]:
    def shares(*wanted: str) -> dict[str, float]:
        row = next((row for row in rows if (row.size, row.weights, row.work) == wanted), None)
        return {"": row.share} if row else {}

    if "avx2" in processor:
        four_bit = [row for row in rows if row.size == "1.7B" and row.weights in ("int4", GGUF)]
        gains = {
            f"{row.weights} {row.work}": gain
            for row in four_bit
            if row.work in ("prefill", "batch") and (gain := row.over(RELEASE))
        }
        yield at_least(f"1.7B: 4-bit prefill and 8 requests over {RELEASE}", 1.6, gains)
    yield at_least("1.7B: 16-bit prefill of the multiply-add peak", 0.85, shares("1.7B", "16-bit", "prefill"), ".0%")
    yield at_least("1.7B: int4 decode of read bandwidth", 0.95, shares("1.7B", "int4", "decode"), ".0%")
    yield at_least("135M: int8 decode after 7,040 of read bandwidth", 0.85, shares("135M", "int8", "long"), ".0%")
    if "avx512" in processor:
        yield _wide_vectors([row for row in rows if row.size == "1.7B" and row.over_peers])
    yield _leads([row for row in rows if row.work in ("decode", "prefill") and row.over(*_INSTALLED_PEERS)])


def _wide_vectors(rows: list[Row]) -> Goal:
    def is_at_the_limit(row: Row) -> bool:
        if row.share < 0.95:
            return False
        if WORK[row.work].decode_only:
            return row.weights != "16-bit"  # Compressed bfloat16 reads fewer bytes than are counted.
        return row.weights == "16-bit"  # The float32 peak is no limit for products of integers.

    cases = {_name(row): f"{row.over_peers:.2f} at {row.share:.0%}" for row in rows}
    missed = [_name(row) for row in rows if row.over_peers < 1.2 and not is_at_the_limit(row)]
    return Goal("With AVX-512 or AMX, 1.20 times the fastest peer or 95% of the limit", cases, missed)


def _leads(rows: list[Row]) -> Goal:
    cases, missed = {}, []
    for row in rows:
        lead, target = row.over(*_INSTALLED_PEERS), _LEAD
        if row.size in ("135M", "360M", "1.7B"):
            target = _SMOLLM2_LEADS.get((row.weights, row.work), _LEAD)
        cases[_name(row)] = f"{lead:.2f} for {target}"
        if lead < target:
            missed.append(_name(row))
    return Goal(f"Decode and prefill over {' and '.join(_INSTALLED_PEERS)}, 1.1 to 1.5 or more", cases, missed)


def _name(row: Row) -> str:
    return f"{row.size} {row.weights} {row.work}"


def _start(found: dict[str, Any]) -> Iterator[Goal]:
    def ratios(kind: str, over: str) -> dict[str, float]:
        return {precision: time_ratio(starts, kind, over) for precision, starts in found["starts"].items()}

    yield at_most("Start from an engine folder over llama.cpp's", 1.5, ratios("engine", "peer"))
    over_release = ratios("checkpoint", "earlier") if found["earlier"] == RELEASE else {}
    yield at_most(f"Start from a checkpoint over {RELEASE}'s", 0.5, over_release)


def _quality(found: dict[str, Any]) -> Iterator[Goal]:
    for key, title in (("kl", "Divergence"), ("bytes", "Size")):
        ratios = {name: cell["Tokenplane"][key] / cell["llama.cpp"][key] for name, cell in found.items()}
        yield at_most(f"{title} over llama.cpp's", 1.1, ratios)


def _overheads(found: dict[str, Any]) -> Iterator[Goal]:
    shares = {precision: max(share.values()) for precision, share in found["python"].items()}
    yield at_most("Python's share of a step", 0.03, shares, ".1%")
    used = {
        precision: memory["peak"] / (1.25 * memory["weights"] + memory["kv"] + 150e6)
        for precision, memory in found["memory"].items()
    }
    yield at_most("Peak memory over 1.25 times the weights, the KV in use and 150 MB", 1, used)


def _adapters(found: dict[str, Any]) -> Iterator[Goal]:
    ours = found["Tokenplane"]
    yield at_least("Speed kept with 16 adapters", 0.8, {"": median(ours["adapted"]) / median(ours["base"])}, ".0%")


def _serving(found: dict[str, Any]) -> Iterator[Goal]:
    for peer, target in (("offline", 0.9), ("llama-server", 1.5), ("llama.cpp", 1.5)):
        ratios = {
            f"{precision}, {work}": median(rates["served"]) / median(rates[peer])
            for precision, result in found.items()
            for work, rates in result["rates"].items()
            if peer in rates
        }
        yield at_least(f"Serving over {peer}", target, ratios)


def _sharing(found: dict[str, Any]) -> Iterator[Goal]:
    steps = {title: cell["steps"] for title, cell in found["neighbours"].items()}
    yield at_most("Steps to a one-token answer beside a large request", 3, steps, ".0f")
    apart, together = (median(found["throughput"][way]) for way in ("apart", "together"))
    yield at_least("48 requests over one call", 0.95, {"": apart / together})


def _speculation(cases: list[dict[str, Any]]) -> Iterator[Goal]:
    for case in cases:
        yield at_least(f"Speculation, {case['title']}", case["target"], {"": case["speculative"] / case["plain"]})


_PARTS: dict[str, Callable[[Any], Iterator[Goal]]] = {
    "start": _start,
    "quality": _quality,
    "overheads": _overheads,
    "adapters": _adapters,
    "serving": _serving,
    "sharing": _sharing,
    "speculation": _speculation,
    "embeddings": embedding_goals,
    "host": host_goals,
}
