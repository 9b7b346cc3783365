"""The process that holds llama.cpp or CTranslate2. It imports only the one that it is asked for."""

from pathlib import Path
from typing import Any

from benchmarks.speed.process import serve
from tokenplane_engine.frontends.measure import Workload, counted_tokens


class Worker:
    def __init__(self) -> None:
        self._peer: Any = None
        self._path: str | None = None

    def llama_cpp(self, path: str, workload: dict[str, Any], threads: int, **options: bool) -> None:
        from benchmarks.llama_cpp_peer import LlamaCpp

        if path == self._path:
            self._peer.configure(Workload(**workload), threads, **options)
        else:
            self._close()
            self._peer, self._path = LlamaCpp(Path(path), Workload(**workload), threads, **options), path
        self._peer.warm_up()

    def ctranslate2(self, path: str, workload: dict[str, Any], threads: int, precision: str, replicas: int) -> None:
        from benchmarks.ctranslate2_peer import CTranslate2

        if self._peer and self._peer.replicas == replicas:
            self._peer.workload = Workload(**workload)
        else:
            self._close()
            self._peer = CTranslate2(Path(path), Workload(**workload), threads, precision=precision, replicas=replicas)
        self._peer.warm_up()

    def seconds(self, workload: dict[str, Any], prompts: list[list[int]]) -> float:
        return float(counted_tokens(Workload(**workload)) / self._peer.tokens_per_second(prompts))

    def _close(self) -> None:
        if self._peer:
            self._peer.close()


if __name__ == "__main__":
    serve(Worker())
