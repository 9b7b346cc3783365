"""The host benchmark's results as Markdown tables. Each figure is the median of its rounds."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.goal import Goal, at_least, at_most
from benchmarks.host.rows import BUSY_SHARE, DEVICE_MS, ROWS, SHARE_OF_RELEASE, TIMES_GREEDY
from benchmarks.release import RELEASE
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
        head = [f"Busy share of a device that takes {DEVICE_MS} ms a step", *versions]
        yield table(head, (_shares(name, found) for name, found in simulated.items()))


def host_goals(results: dict[str, Any]) -> Iterator[Goal]:
    rows = results["rows"]
    for name, found in rows.items():
        title, greedy = ROWS[name].title, f"greedy-{ROWS[name].batch}"
        if name in SHARE_OF_RELEASE and results["against"] == RELEASE:
            ratio = _median(found["current"], "host_ms") / _median(found["earlier"], "host_ms")
            yield at_most(f"Host time over {RELEASE}'s", SHARE_OF_RELEASE[name], {title: ratio})
        if name in TIMES_GREEDY and greedy in rows:
            ratio = _median(found["current"], "host_ms") / _median(rows[greedy]["current"], "host_ms")
            yield at_most("Host time over greedy's", TIMES_GREEDY[name], {title: ratio})
        if name in BUSY_SHARE:
            busy = _median(found["current"], "busy")
            yield at_least("Busy share of a simulated device", BUSY_SHARE[name], {title: busy}, ".0%")


def _times(name: str, timed: dict[str, list[Rounds]], against: str | None) -> list[str]:
    row, current = ROWS[name], timed[name][-1]
    time = _median(current, "host_ms")
    cells = [row.title, *(_spread(each, "host_ms", ".3g") for each in timed[name])]
    cells.append(f"{_median(current, 'wall_ms'):.3g}")
    if against:
        cells.append(f"{time / _median(timed[name][0], 'host_ms'):.3g}")
    greedy = f"greedy-{row.batch}"
    if greedy == name or greedy not in timed:
        return [*cells, ""]
    return [*cells, f"{time / _median(timed[greedy][-1], 'host_ms'):.3g}"]


def _bytes(name: str, found: list[Rounds]) -> list[str]:
    return [ROWS[name].title, *(f"{_median(each, way):,.0f}" for way in ("uploaded", "downloaded") for each in found)]


def _shares(name: str, found: list[Rounds]) -> list[str]:
    return [ROWS[name].title, *(_spread(each, "busy", ".1%") for each in found)]


def _median(rounds: Rounds, key: str) -> float:
    return median(figures[key] for figures in rounds)


def _spread(rounds: Rounds, key: str, form: str) -> str:
    values = [figures[key] for figures in rounds]
    spread = f" ({min(values):{form}}-{max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{spread}"
