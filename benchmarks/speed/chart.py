"""The headline as a chart: a panel for each model and processor, with our speed beside the fastest peer's."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.models import title_of
from benchmarks.speed.comparison import Cells
from benchmarks.speed.rows import Row, rows_of
from benchmarks.speed.work import OURS, SHORT_WORK, WEIGHTS, WORK

_COLOURS = dict(zip(WEIGHTS, ("#1f5fa8", "#23867a", "#c9771a", "#8a4f9e"), strict=True))


def draw(speeds: dict[str, dict[str, Cells]], path: Path) -> None:
    """Draw the speeds of each processor. Nothing is written if no peer has run."""
    charted = {processor: rows for processor, speed in speeds.items() if (rows := _charted_rows(speed))}
    if not charted:
        return
    columns = max(len({row.size for row in rows}) for rows in charted.values())
    longest = max(row.over_peers for rows in charted.values() for row in rows)
    figure = Figure(figsize=(max(1.2 + 3.1 * columns, 6), 0.5 + 4 * len(charted)), layout="constrained")
    parts = figure.subfigures(len(charted), squeeze=False).flat
    for part, (processor, rows) in zip(parts, charted.items(), strict=True):
        sizes = list(dict.fromkeys(row.size for row in rows))
        part.suptitle(f"Tokenplane's speed over the fastest peer's. {processor}", fontsize=10)
        for axes, size in zip(part.subplots(1, len(sizes), sharey=True, squeeze=False).flat, sizes, strict=True):
            _panel(axes, [row for row in rows if row.size == size])
            axes.set_xlim(0, max(longest, 1) * 1.18)
            axes.set_title(title_of(size), fontsize=10)
    legend = [Patch(color=colour, label=weights) for weights, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _charted_rows(speed: dict[str, Cells]) -> list[Row]:
    return [row for row in rows_of(speed) if row.work in SHORT_WORK and row.over_peers]


def _panel(axes: Any, rows: list[Row]) -> None:
    group_height = len(WEIGHTS) + 0.7
    for row in rows:
        place = SHORT_WORK.index(row.work) * group_height + WEIGHTS.index(row.weights)
        bar = axes.barh(place, row.over_peers, height=0.88, color=_COLOURS[row.weights])
        axes.bar_label(bar, fmt="%.2f", padding=3, fontsize=9)
        axes.text(0.04, place, f"{median(row.values(OURS)):.0f} tokens/s", color="white", va="center", fontsize=8)
    middles = [index * group_height + (len(WEIGHTS) - 1) / 2 for index in range(len(SHORT_WORK))]
    axes.set_yticks(middles, [WORK[work].title for work in SHORT_WORK])
    axes.set_ylim(len(SHORT_WORK) * group_height - 1, -0.7)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
