"""Markdown tables, and the figures in them."""

from collections.abc import Iterable, Sequence
from statistics import median


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def spread(rates: Sequence[float]) -> str:
    """Format the median, and then the lowest and the highest if there are several."""
    digits = 1 if median(rates) < 100 else 0
    if len(rates) == 1:
        return f"{rates[0]:.{digits}f}"
    return f"{median(rates):.{digits}f} ({min(rates):.{digits}f}-{max(rates):.{digits}f})"
