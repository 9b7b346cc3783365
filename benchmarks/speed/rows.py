"""The saved cells as rows, in the order in which they are shown, with the figures that follow from their samples."""

from statistics import median
from typing import NamedTuple

from benchmarks.models import HEADLINE, MODELS
from benchmarks.speed.comparison import Cell, Cells
from benchmarks.speed.work import OURS, WEIGHTS, WORK


class Row(NamedTuple):
    size: str
    weights: str
    work: str
    cell: Cell

    def engines(self, kind: str) -> list[str]:
        return [name for name, entry in self.cell.items() if entry["kind"] == kind]

    def values(self, engine: str, key: str = "rate") -> list[float]:
        return [sample[key] for sample in self.cell[engine]["samples"]]

    @property
    def share(self) -> float:
        """Our share of the machine's limit. Each round is set against its own measurement of the limit."""
        return median(self.values(OURS, "share"))

    def over(self, *engines: str) -> float | None:
        """Return our median over that of the fastest of `engines`, or None if none of them ran."""
        theirs = [median(self.values(engine)) for engine in engines if engine in self.cell]
        return median(self.values(OURS)) / max(theirs) if theirs else None

    @property
    def over_peers(self) -> float | None:
        return self.over(*self.engines("peer"))


def rows_of(speed: dict[str, Cells]) -> list[Row]:
    sizes = sorted(MODELS, key=lambda size: size not in HEADLINE)
    return [
        Row(size, weights, work, cell)
        for size in sizes
        for weights in WEIGHTS
        for work in WORK
        if OURS in (cell := speed.get(size, {}).get(weights, {}).get(work, {}))
    ]
