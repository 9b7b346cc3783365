"""The process that holds one engine. It imports only the one that it is asked for."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.process import serve
from tokenplane import Array


class Tokenplane:
    """`LLM.embed` with default settings."""

    def __init__(self, folder: Path, threads: int) -> None:
        from tokenplane_engine import LLM

        self._llm = LLM(folder, backend="cpu", threads=threads)

    def embed(self, texts: list[str]) -> Array:
        return np.array([result.outputs.embedding for result in self._llm.embed(texts, truncate_prompt_tokens=-1)])

    def close(self) -> None:
        self._llm.close()


class Worker:
    def __init__(self) -> None:
        self._engine: Any = None
        self._vectors: Array = np.empty(0)

    def open(self, engine: str, folder: str, cache: str, threads: int, settings: dict[str, Any]) -> None:
        if self._engine:
            self._engine.close()
        if engine == "ONNX Runtime":
            from benchmarks.embeddings.onnx_runtime_peer import OnnxRuntime

            self._engine = OnnxRuntime(Path(folder), Path(cache), threads, **settings)
        elif engine == "llama.cpp":
            from benchmarks.embeddings.llama_cpp_peer import LlamaCpp

            self._engine = LlamaCpp(Path(folder), Path(cache), threads, **settings)
        else:
            self._engine = Tokenplane(Path(folder), threads)

    def seconds(self, texts: list[str]) -> float:
        """Time the whole way from texts to unit vectors."""
        start = time.perf_counter()
        self._vectors = self._engine.embed(texts)
        return time.perf_counter() - start

    def vectors(self) -> Any:
        """Return those of the last texts."""
        return self._vectors.tolist()


if __name__ == "__main__":
    serve(Worker())
