"""The peers that `make bench` installs, as engines of the comparison."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import attrs

from benchmarks import ctranslate2_peer, llama_cpp_peer
from benchmarks.models import Model
from benchmarks.speed.process import started
from benchmarks.speed.timing import time_worker
from benchmarks.speed.work import Job, Sample, Setting, Timer, file_settings, file_type
from tokenplane_engine.frontends.measure import Workload
from tokenplane_engine.models.description import read_description


def gguf_file(model: Model, file_type: str) -> Path:
    return llama_cpp_peer.file_of_type(model.folder, file_type, model.cache)


@attrs.frozen
class LlamaCpp:
    threads: int
    name = "llama.cpp"
    kind = "peer"

    def weights_for(self, model: Model, weights: str) -> str | None:
        return weights

    def settings(self, weights: str, workload: Workload) -> list[Setting]:
        attention = [{"flash_attention": True, "unified": False}, {"flash_attention": False, "unified": False}]
        if workload.requests > 1:
            attention.append({"flash_attention": True, "unified": True})
        return [file | each for file in file_settings(weights) for each in attention]

    def start(self, model: Model, weights: str, least_seconds: float) -> AbstractContextManager[Timer]:
        def options(setting: Setting) -> dict[str, Any]:
            attention = {key: setting[key] for key in ("flash_attention", "unified")}
            return {"path": str(gguf_file(model, file_type(weights, setting))), "threads": self.threads, **attention}

        return _worker("llama_cpp", options, model, least_seconds)


@attrs.frozen
class CTranslate2:
    """It runs prefill and batches. In decode, it was the slowest engine on every model that was tried."""

    threads: int
    name = "CTranslate2"
    kind = "peer"

    def weights_for(self, model: Model, weights: str) -> str | None:
        if weights in ctranslate2_peer.COMPUTE_TYPES and ctranslate2_peer.can_run(model.folder):
            return weights
        return None

    def settings(self, weights: str, workload: Workload) -> list[Setting]:
        if workload.decode_only:
            return []
        most = min(self.threads, workload.requests)
        return [{"replicas": replicas} for replicas in sorted({1, most})]

    def start(self, model: Model, weights: str, least_seconds: float) -> AbstractContextManager[Timer]:
        path = ctranslate2_peer.converted(model.folder, model.cache)
        fixed = {"path": str(path), "threads": self.threads, "precision": weights}
        return _worker("ctranslate2", lambda setting: fixed | setting, model, least_seconds)


@contextmanager
def _worker(
    peer: str, options: Callable[[Setting], dict[str, Any]], model: Model, least_seconds: float
) -> Iterator[Timer]:
    vocab_size = read_description(model.folder).vocab_size
    latest: Job | None = None

    def sample(job: Job) -> Sample:
        nonlocal latest
        workload, setting = job
        if job != latest:  # Otherwise the peer keeps the context that it has filled.
            call(peer, workload=attrs.asdict(workload), **options(setting))
            latest = job
        return {"rate": time_worker(call, workload, vocab_size, least_seconds)}

    with started("benchmarks.speed.peer_worker") as call:
        yield lambda jobs: [sample(job) for job in jobs]
