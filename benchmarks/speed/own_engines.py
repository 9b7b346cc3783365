"""Tokenplane as an engine of the comparison: this checkout, and an earlier commit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs

from benchmarks.models import Model, quantization_of
from benchmarks.release import RELEASE, Release
from benchmarks.speed.process import started
from benchmarks.speed.timing import time_worker
from benchmarks.speed.work import GGUF, OURS, Job, Sample, Setting, Timer
from tokenplane_engine.frontends.measure import Workload
from tokenplane_engine.models.description import read_description

_WORKER = "benchmarks.speed.own_worker"

GgufMaker = Callable[[Model, str], Path]
"""It returns a model's GGUF file of the given type, such as "Q4_0"."""


@attrs.frozen
class Current:
    """This checkout. It measures the machine's limits in each of its turns."""

    threads: int
    gguf: GgufMaker
    name = OURS
    kind = "ours"

    def weights_for(self, model: Model, weights: str) -> str | None:
        return weights

    def settings(self, weights: str, workload: Workload) -> list[Setting]:
        return [{}]

    @contextmanager
    def start(self, model: Model, weights: str, least_seconds: float) -> Iterator[Timer]:
        vocab_size = read_description(model.folder).vocab_size

        def timer(jobs: list[Job]) -> list[Sample]:
            peaks = call("peaks")
            return [sample(workload, peaks) for workload, _ in jobs]

        def sample(workload: Workload, peaks: dict[str, float]) -> Sample:
            rate = time_worker(call, workload, vocab_size, least_seconds)
            limit = peaks["read_bytes_per_second" if workload.decode_only else "flops"]
            cost = call("cost_per_token", workload=attrs.asdict(workload))
            return {"rate": rate, "limit": limit, "share": rate * cost / limit}

        with started(_WORKER) as call:
            call("load", threads=self.threads, packages=None, **_source(model, weights, self.gguf))
            yield timer


@attrs.frozen
class Earlier:
    """An earlier commit. The first release reads no GGUF, so beside such a file it runs its own int4."""

    threads: int
    gguf: GgufMaker
    release: Release
    kind = "earlier"

    @property
    def name(self) -> str:
        return self.release.name

    def weights_for(self, model: Model, weights: str) -> str | None:
        if not self.release.can_run(model.size):
            return None
        return "int4" if weights == GGUF and self.name == RELEASE else weights

    def settings(self, weights: str, workload: Workload) -> list[Setting]:
        return [{}]

    @contextmanager
    def start(self, model: Model, weights: str, least_seconds: float) -> Iterator[Timer]:
        vocab_size = read_description(model.folder).vocab_size

        def timer(jobs: list[Job]) -> list[Sample]:
            return [{"rate": time_worker(call, workload, vocab_size, least_seconds)} for workload, _ in jobs]

        with started(_WORKER, self.release.python, self.release.environment) as call:
            call("load", threads=self.threads, packages=str(self.release.folder), **_source(model, weights, self.gguf))
            yield timer


def _source(model: Model, weights: str, gguf: GgufMaker) -> dict[str, str | None]:
    if weights == GGUF:
        return {"model": str(gguf(model, GGUF)), "quantization": None}
    return {"model": str(model.folder), "quantization": quantization_of(weights)}
