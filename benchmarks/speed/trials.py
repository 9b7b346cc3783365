"""Finds each peer's best setting in a short trial on a small model, and remembers it on disk."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import attrs

from benchmarks.models import Model
from benchmarks.speed.work import WORK, Engine, Setting

_PASSES = 2
"""The better one counts, so that one slow moment does not drop a good setting."""
_TIE = 0.98
"""A trial cannot tell closer settings apart. The earlier one wins, which saves making and loading a second file."""
_LONGEST_PROMPT = 2049
"""Attention is most of a step at this length already."""


class Trials:
    def __init__(self, path: Path, processor: str, small_model: Callable[[], Model]) -> None:
        self._path = path
        self._processor = processor
        self._small_model = small_model

    def best(self, engine: Engine, weights: str, work: str) -> Setting | None:
        """Return the fastest setting, or None if the engine does not run this work."""
        settings = engine.settings(weights, WORK[work])
        if len(settings) < 2:
            return settings[0] if settings else None
        if weights != "16-bit":
            weights = "int8"  # Quantised weights leave only the attention and the batching to choose.
        key = f"{self._processor}; {engine.name}; {weights}; {work}"
        held = json.loads(self._path.read_text()) if self._path.exists() else {}
        if held.get(key, {}).get("settings") != settings:
            print(f"  A trial of {engine.name}'s settings for {weights} {work}", file=sys.stderr)
            held[key] = {"settings": settings, "rates": self._rates(engine, weights, work, settings)}
            self._path.write_text(json.dumps(held, indent=1))
        rates = held[key]["rates"]
        return next(setting for setting, rate in zip(settings, rates, strict=True) if rate >= _TIE * max(rates))

    def _rates(self, engine: Engine, weights: str, work: str, settings: list[Setting]) -> list[float]:
        workload = attrs.evolve(WORK[work], prompt_tokens=min(WORK[work].prompt_tokens, _LONGEST_PROMPT))
        with engine.start(self._small_model(), weights, least_seconds=0) as timer:
            passes = [timer([(workload, setting) for setting in settings]) for _ in range(_PASSES)]
        return [max(sample["rate"] for sample in samples) for samples in zip(*passes, strict=True)]
