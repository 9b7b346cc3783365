"""The table and the target of the embeddings benchmark."""

from collections.abc import Iterator
from statistics import mean, median
from typing import Any

from benchmarks.goal import Goal, at_least
from benchmarks.tables import spread, table


def embedding_tables(found: dict[str, Any]) -> Iterator[str]:
    lengths, leads = found["lengths"], _leads(found)
    yield f"{len(lengths)} texts of {min(lengths)} to {max(lengths)} tokens, with a mean of {mean(lengths):.0f}."
    rows = [["Tokenplane", "The defaults", spread(found["engines"]["Tokenplane"]["rates"]), "", ""]]
    for peer, lead in leads.items():
        result = found["engines"][peer]
        settings = ", ".join(f"`{name}={value}`" for name, value in result["settings"].items())
        rows.append([peer, settings, spread(result["rates"]), f"**{lead:.2f}**", f"{result['difference']:.0e}"])
    yield table(["Engine", "Its fastest settings", "Texts/s", "Tokenplane over it", "Largest difference"], rows)


def embedding_goals(found: dict[str, Any]) -> Iterator[Goal]:
    yield at_least("Embeddings over each peer", 1.2, _leads(found))


def _leads(found: dict[str, Any]) -> dict[str, float]:
    rates = {engine: median(result["rates"]) for engine, result in found["engines"].items()}
    ours = rates.pop("Tokenplane")
    return {peer: ours / rate for peer, rate in rates.items()}
