"""One processor's speeds as one Markdown table."""

from collections.abc import Iterator
from statistics import median

from benchmarks.models import title_of
from benchmarks.release import RELEASE
from benchmarks.speed.comparison import Cells
from benchmarks.speed.rows import Row, rows_of
from benchmarks.speed.work import GGUF, OURS, WORK
from benchmarks.tables import spread, table


def speed_tables(speed: dict[str, Cells]) -> Iterator[str]:
    if not (rows := rows_of(speed)):
        return
    yield _limits(rows)
    peers, earlier = _engines(rows, "peer"), _engines(rows, "earlier")
    head = ["Model", "Weights", "Work, in tokens/s", OURS, "Of the limit", *peers]
    if peers:
        head.append("Over the fastest peer")
    head += [f"Over {commit}" for commit in earlier]
    previous = [None, *rows[:-1]]
    lines = [_labels(row, above) + _figures(row, peers, earlier) for row, above in zip(rows, previous, strict=True)]
    yield table(head, lines)
    if any(row.weights == GGUF and RELEASE in row.cell for row in rows):
        yield f"{RELEASE} reads no GGUF, so the {GGUF} rows are over its int4."


def _engines(rows: list[Row], kind: str) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.engines(kind)))


def _limits(rows: list[Row]) -> str:
    sentences = []
    for is_decode, name, unit in [(True, "Decode", "GB/s of reading"), (False, "Other work", "GFLOP/s in float32")]:
        chosen = [row for row in rows if WORK[row.work].decode_only == is_decode]
        if limits := [limit / 1e9 for row in chosen for limit in row.values(OURS, "limit")]:
            sentences.append(f"{name} is set against {spread(limits)} {unit}.")
    return " ".join(sentences)


def _labels(row: Row, above: Row | None) -> list[str]:
    """Leave out the model and the weights where they are those of the row above."""
    labels = [title_of(row.size), row.weights, WORK[row.work].title]
    if above and above.size == row.size:
        labels[0] = ""
        if above.weights == row.weights:
            labels[1] = ""
    return labels


def _figures(row: Row, peers: list[str], earlier: list[str]) -> list[str]:
    figures = [spread(row.values(OURS)), f"{row.share:.0%}"]
    figures += [spread([median(row.values(peer))]) if peer in row.cell else "" for peer in peers]
    if peers:
        figures.append(f"**{row.over_peers:.2f}**" if row.over_peers else "")
    return figures + [f"{row.over(commit):.2f}" if commit in row.cell else "" for commit in earlier]
