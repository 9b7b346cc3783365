"""The models that the benchmarks run."""

from pathlib import Path
from typing import NamedTuple

from tokenplane_engine.checkpoints.source import find_model

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "3B": "HuggingFaceTB/SmolLM3-3B",
    "1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
HEADLINE = ("1.7B", "3B", "1B-A400M")
PRECISIONS = ("16-bit", "int8", "int4")
CACHE = Path(__file__).resolve().parents[1] / "build" / "bench"
"""It holds what is made once: the peers' files, earlier commits, and the outcomes of trials."""


class Model(NamedTuple):
    size: str
    """Its key in `MODELS`."""
    folder: Path
    cache: Path
    """The folder for the files that are made from it."""


def open_model(size: str) -> Model:
    cache = CACHE / MODELS[size].split("/")[-1]
    cache.mkdir(parents=True, exist_ok=True)
    return Model(size, find_model(MODELS[size]), cache)


def title_of(size: str) -> str:
    if size == "1B-A400M":
        return "Granite MoE"
    return MODELS[size].split("/")[-1].removesuffix("-Instruct")


def quantization_of(precision: str) -> str | None:
    return None if precision == "16-bit" else precision
