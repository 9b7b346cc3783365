"""CTranslate2, timed through `generate_batch`, with greedy sampling and no detokenising."""

import json
import os
import time
from pathlib import Path

import ctranslate2

from tokenplane_engine.frontends.measure import Workload, counted_tokens

COMPUTE_TYPES = {"16-bit": "float32", "int8": "int8"}
"""It has no 16-bit arithmetic on a CPU, and no 4-bit weights."""


def can_run(folder: Path) -> bool:
    """It has no mixtures of experts."""
    return "num_local_experts" not in json.loads((folder / "config.json").read_text())


def converted(folder: Path, cache: Path) -> Path:
    """The model in CTranslate2's format. It is made once."""
    path = cache / "ctranslate2"
    if not path.exists():
        partial = path.with_suffix(".partial")
        ctranslate2.converters.TransformersConverter(str(folder)).convert(
            str(partial), quantization="float32", force=True
        )
        partial.rename(path)
    return path


class CTranslate2:
    def __init__(self, path: Path, workload: Workload, threads: int, *, precision: str, replicas: int) -> None:
        """The threads and the requests are shared out among `replicas` copies of the model."""
        self._generator = ctranslate2.Generator(
            os.fspath(path),
            compute_type=COMPUTE_TYPES[precision],
            inter_threads=replicas,
            intra_threads=threads // replicas,
        )
        self._tokens = json.loads((path / "vocabulary.json").read_text())
        self._workload = workload
        self._batch_size = -(-workload.requests // replicas)

    def warm_up(self) -> None:
        self._generate([self._tokens[5:7]] * self._workload.requests, None, 1)

    def tokens_per_second(self, prompts: list[list[int]]) -> float:
        workload = self._workload
        batch, prefix = [[self._tokens[token] for token in prompt] for prompt in prompts], None
        if workload.decode_only and workload.prompt_tokens > 1:
            batch, prefix = [batch[0][-1:]], batch[0][:-1]
            self._generate(batch, prefix, 1)  # It keeps a static prompt's keys and values.
        start = time.perf_counter()
        self._generate(batch, prefix, workload.output_tokens)
        return counted_tokens(workload) / (time.perf_counter() - start)

    def close(self) -> None:
        del self._generator

    def _generate(self, batch: list[list[str]], prefix: list[str] | None, count: int) -> None:
        results = self._generator.generate_batch(
            batch,
            static_prompt=prefix,
            max_batch_size=self._batch_size,
            max_length=count,
            min_length=count,
            include_prompt_in_result=False,
        )
        if {len(result.sequences_ids[0]) for result in results} != {count}:
            raise RuntimeError(f"CTranslate2 did not generate {count} tokens")
