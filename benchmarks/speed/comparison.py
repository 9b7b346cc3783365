"""Has the engines take turns, round after round, so that all of them meet the same load on the machine."""

import itertools
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import attrs

from benchmarks.models import Model
from benchmarks.speed.trials import Trials
from benchmarks.speed.work import WORK, Engine, Job, Sample, Timer

Cell = dict[str, dict[str, Any]]
"""One model's results for one kind of weights and of work. Each engine has a "kind", a "setting" and "samples"."""
Cells = dict[str, dict[str, Cell]]
"""By weights, and then by work."""
_TakeTurn = Callable[[Engine, str, list[Job], int], list[Sample]]


@attrs.define(kw_only=True)
class Comparison:
    engines: Sequence[Engine]
    trials: Trials
    rounds: int
    save: Callable[[], None]
    """It is called after every turn."""
    resume: bool = False
    """Whether the saved rounds count. Otherwise a cell starts anew, since only ratios from one run can be trusted."""
    least_seconds: float = 2
    failures: list[str] = attrs.Factory(list)
    """An engine that fails is left out of that turn, so that a long run is not lost."""

    def run(self, model: Model, all_weights: Sequence[str], work: Sequence[str], cells: Cells) -> None:
        """Fill `cells`, with one engine in memory at a time."""
        timed: dict[tuple[object, ...], list[Sample]] = {}  # One timing may serve the rows of two kinds of weights.

        def take_turn(engine: Engine, weights: str, jobs: list[Job], round_index: int) -> list[Sample]:
            turn = (round_index, engine.name, weights, *(workload for workload, _ in jobs))
            if turn not in timed:
                with engine.start(model, weights, self.least_seconds) as timer:
                    timed[turn] = timer(jobs)
            return timed[turn]

        self._run_rounds(take_turn, model, all_weights, work, cells)

    def run_together(self, model: Model, weights: str, work: str, cells: Cells) -> None:
        """Fill one cell with every engine in memory, so that each fills a long context only once."""
        timers: dict[str, Timer] = {}

        def take_turn(engine: Engine, weights: str, jobs: list[Job], round_index: int) -> list[Sample]:
            if engine.name not in timers:
                timers[engine.name] = running.enter_context(engine.start(model, weights, self.least_seconds))
            return timers[engine.name](jobs)

        with ExitStack() as running:
            self._run_rounds(take_turn, model, [weights], [work], cells)

    def _run_rounds(
        self, take_turn: _TakeTurn, model: Model, all_weights: Sequence[str], work: Sequence[str], cells: Cells
    ) -> None:
        for weights, name in itertools.product(all_weights, work):
            if not self.resume or name not in cells.get(weights, {}):
                cells.setdefault(weights, {})[name] = {}
        for index, weights in itertools.product(range(self.rounds), all_weights):
            for engine in reversed(self.engines) if index % 2 else self.engines:
                title = f"{model.size} {weights}, round {index + 1}, {engine.name}"
                missing = [name for name in work if _rounds_in(cells[weights][name], engine) <= index]
                own_weights = engine.weights_for(model, weights)
                try:
                    if own_weights and (jobs := self._jobs(engine, own_weights, missing)):
                        start = time.perf_counter()
                        samples = take_turn(engine, own_weights, list(jobs.values()), index)
                        rates = self._record(engine, jobs, samples, cells[weights])
                        print(f"  {title}: {rates} (in {time.perf_counter() - start:.0f} s)", file=sys.stderr)
                except ChildProcessError as error:
                    self.failures.append(f"{title} failed: {error}")
                    print(f"  {self.failures[-1]}", file=sys.stderr)

    def _jobs(self, engine: Engine, weights: str, work: Sequence[str]) -> dict[str, Job]:
        best = {name: self.trials.best(engine, weights, name) for name in work}
        return {name: (WORK[name], setting) for name, setting in best.items() if setting is not None}

    def _record(self, engine: Engine, jobs: dict[str, Job], samples: list[Sample], cells: dict[str, Cell]) -> str:
        """Save a turn's samples, and return a summary of them."""
        for (name, (_, setting)), sample in zip(jobs.items(), samples, strict=True):
            entry = cells[name].setdefault(engine.name, {"kind": engine.kind, "setting": setting, "samples": []})
            entry["samples"].append(sample)
        self.save()
        return ", ".join(f"{name} {sample['rate']:.1f}" for name, sample in zip(jobs, samples, strict=True))


def _rounds_in(cell: Cell, engine: Engine) -> int:
    return len(cell[engine.name]["samples"]) if engine.name in cell else 0
