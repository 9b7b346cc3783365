"""The host benchmark's results as Markdown tables. Each figure is the median of its rounds."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.host.rows import BUSY_SHARE, DEVICE_MS, RELEASE, ROWS, SHARE_OF_RELEASE, TIMES_GREEDY
from benchmarks.tables import table

Rounds = list[dict[str, float]]


def host_tables(results: dict[str, Any]) -> Iterator[str]:
    against = results["against"]
    versions = [against, "This checkout"] if against else ["This checkout"]
    order = ["earlier", "current"] if against else ["current"]
    rounds = {name: [found[version] for version in order] for name, found in results["rows"].items()}
    timed = {name: found for name, found in rounds.items() if not ROWS[name].device_ms}
    simulated = {name: found for name, found in rounds.items() if ROWS[name].device_ms}
    if timed:
        ratios = [f"Over {against}"] if against else []
        head = ["Host time for a step, in ms", *versions, "By the wall clock", *ratios, "Over greedy"]
        yield table(head, (_times(name, timed, against) for name in timed))
        head = ["Bytes for a step", *(f"{way}, {version}" for way in ("Up", "Down") for version in versions)]
        yield table(head, (_bytes(name, found) for name, found in timed.items()))
    if simulated:
        head = [f"Busy share of a device that takes {DEVICE_MS} ms a step", *versions, "Target"]
        yield table(head, (_shares(name, found) for name, found in simulated.items()))


def _times(name: str, timed: dict[str, list[Rounds]], against: str | None) -> list[str]:
    row, current = ROWS[name], timed[name][-1]
    time = _median(current, "host_ms")
    cells = [row.title, *(_spread(each, "host_ms", ".3g") for each in timed[name])]
    cells.append(f"{_median(current, 'wall_ms'):.3g}")
    if against:
        target = SHARE_OF_RELEASE.get(name) if against == RELEASE else None
        cells.append(_ratio(time / _median(timed[name][0], "host_ms"), target))
    greedy = f"greedy-{row.batch}"
    if greedy == name or greedy not in timed:
        return [*cells, ""]
    return [*cells, _ratio(time / _median(timed[greedy][-1], "host_ms"), TIMES_GREEDY.get(name))]


def _bytes(name: str, found: list[Rounds]) -> list[str]:
    return [ROWS[name].title, *(f"{_median(each, way):,.0f}" for way in ("uploaded", "downloaded") for each in found)]


def _shares(name: str, found: list[Rounds]) -> list[str]:
    cells = [ROWS[name].title, *(_spread(each, "busy", ".1%") for each in found)]
    if name not in BUSY_SHARE:
        return [*cells, ""]
    missed = " (missed)" if _median(found[-1], "busy") < BUSY_SHARE[name] else ""
    return [*cells, f"{BUSY_SHARE[name]:.0%}{missed}"]


def _ratio(value: float, most: float | None) -> str:
    if most is None:
        return f"{value:.3g}"
    missed = ", missed" if value > most else ""
    return f"**{value:.3g}** (target {most}{missed})"


def _median(rounds: Rounds, key: str) -> float:
    return median(figures[key] for figures in rounds)


def _spread(rounds: Rounds, key: str, form: str) -> str:
    values = [figures[key] for figures in rounds]
    spread = f" ({min(values):{form}}-{max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{spread}"
