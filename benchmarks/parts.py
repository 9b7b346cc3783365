"""The parts of `make bench`: what each measures, and on which models."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import attrs

from benchmarks import overheads
from benchmarks.embeddings.comparison import measure_embeddings
from benchmarks.host.comparison import measure_host
from benchmarks.kv_quality import measure_kv_quality
from benchmarks.models import CACHE, HEADLINE, PRECISIONS, Model, open_model, title_of
from benchmarks.phases import measure_phases
from benchmarks.release import Release, install
from benchmarks.results import Results, this_processor
from benchmarks.serving import find_llama_server, measure_serving
from benchmarks.sharing import measure_sharing
from benchmarks.speculation import measure_speculation
from benchmarks.speed.comparison import Cells, Comparison
from benchmarks.speed.own_engines import Current, Earlier
from benchmarks.speed.peer_engines import gguf_file
from benchmarks.speed.trials import Trials
from benchmarks.speed.work import Engine
from benchmarks.start_up import measure_start_up
from benchmarks.windows import measure_windows


@attrs.frozen(kw_only=True)
class Options:
    sizes: Sequence[str] | None
    """None leaves each part its own."""
    weights: Sequence[str]
    work: Sequence[str]
    peers: Sequence[Engine]
    against: str | None
    rounds: int
    resume: bool
    threads: int

    @property
    def precisions(self) -> list[str]:
        return [weights for weights in self.weights if weights in PRECISIONS]


class Run:
    """One run of the benchmarks on this processor."""

    def __init__(self, options: Options, results: Results) -> None:
        self.options = options
        self._results = results
        self._processor = this_processor(options.threads)
        self._failures: list[str] = []

    def measure(self, parts: Iterable[str]) -> list[str]:
        """Run the parts and save their results. Return a line for each turn in which an engine failed."""
        for name in parts:
            part = PARTS[name]
            if isinstance(part, _OwnModels):
                print(name, file=sys.stderr)
                self._save(name, "", part.measure(self))
                continue
            for size in self.options.sizes or part.sizes:
                print(f"{name}, {title_of(size)}", file=sys.stderr)
                self._save(name, size, part.measure(self, open_model(size)))
        return self._failures

    @cached_property
    def earlier(self) -> Release | None:
        return install(self.options.against, CACHE) if self.options.against else None

    @cached_property
    def comparison(self) -> Comparison:
        options = self.options
        engines: list[Engine] = [Current(options.threads, gguf_file)]
        if self.earlier:
            engines.append(Earlier(options.threads, gguf_file, self.earlier))
        return Comparison(
            engines=[*engines, *options.peers],
            trials=Trials(CACHE / "trials.json", self._processor, lambda: open_model("135M")),
            rounds=options.rounds,
            save=self._results.save,
            resume=options.resume,
            failures=self._failures,
        )

    def speeds(self, model: Model) -> Cells:
        return self._results.of(self._processor, "speed").setdefault(model.size, {})

    def _save(self, part: str, size: str, found: Any) -> None:
        if found is not None:  # A comparison saves its own cells.
            self._results.of(self._processor, part)[size] = found
            self._results.save()


class _EachModel(NamedTuple):
    measure: Callable[[Run, Model], Any]
    sizes: Sequence[str] = ("135M",)


class _OwnModels(NamedTuple):
    measure: Callable[[Run], Any]


def _speed(run: Run, model: Model) -> None:
    run.comparison.run(model, run.options.weights, run.options.work, run.speeds(model))


def _long(run: Run) -> None:
    model = open_model("135M")
    run.comparison.run_together(model, "int8", "long", run.speeds(model))


def _start(run: Run, model: Model) -> Any:
    options = run.options
    earlier = run.earlier if run.earlier and run.earlier.can_run(model.size) else None
    return measure_start_up(model, options.precisions, options.threads, options.rounds, earlier, gguf_file)


def _quality(run: Run, model: Model) -> Any:
    from benchmarks.quality import measure_quality  # The other parts do without torch and its memory.

    return measure_quality(model.folder, model.cache, run.options.precisions, run.options.threads)


def _kv_quality(run: Run, model: Model) -> Any:
    return measure_kv_quality(model.folder, run.options.threads)


def _overheads(run: Run, model: Model) -> Any:
    return overheads.measure_overheads(model, run.options.precisions, run.options.threads)


def _adapters(run: Run, model: Model) -> Any:
    from benchmarks.adapters import measure_adapters  # It needs torch too.

    return measure_adapters(model.folder, model.cache, run.options.threads, run.options.rounds)


def _serving(run: Run, model: Model) -> Any:
    if not find_llama_server():
        print("  no llama-server is on PATH or named in LLAMA_SERVER, so it is left out", file=sys.stderr)
    return {
        precision: measure_serving(model.folder, model.cache, precision, run.options.threads, run.options.rounds)
        for precision in run.options.precisions
    }


def _sharing(run: Run, model: Model) -> Any:
    return measure_sharing(model.folder, run.options.threads, run.options.rounds)


def _windows(run: Run, model: Model) -> Any:
    return measure_windows(model.folder, model.cache, run.options.threads)


def _speculation(run: Run) -> Any:
    return measure_speculation(run.options.threads)


def _embeddings(run: Run) -> Any:
    return measure_embeddings(run.options.threads, run.options.rounds)


def _host(run: Run) -> Any:
    return measure_host(run.options.rounds, against=run.options.against)


PARTS: dict[str, _EachModel | _OwnModels] = {
    "speed": _EachModel(_speed, HEADLINE),
    "long": _OwnModels(_long),
    "start": _EachModel(_start, ["1.7B"]),
    "quality": _EachModel(_quality),
    "kv_quality": _EachModel(_kv_quality),
    "overheads": _EachModel(_overheads),
    "adapters": _EachModel(_adapters),
    "serving": _EachModel(_serving),
    "sharing": _EachModel(_sharing),
    "windows": _EachModel(_windows),
    "phases": _OwnModels(lambda run: measure_phases()),
    "speculation": _OwnModels(_speculation),
    "embeddings": _OwnModels(_embeddings),
    "host": _OwnModels(_host),
}
DEFAULT_PARTS = ("speed", "long", "start")
