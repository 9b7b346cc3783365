"""CTranslate2, timed through `generate_batch`, with greedy sampling and no detokenising."""

import json
import os
import time
from pathlib import Path

import ctranslate2

from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.frontends.measure import Workload, counted_tokens

COMPUTE_TYPES = {"16-bit": "float32", "int8": "int8_float32"}
"""It has no 16-bit arithmetic on a CPU, and no 4-bit weights."""


def can_run(folder: Path) -> bool:
    """It has no converter for SmolLM3 or for mixtures of experts."""
    return json.loads((folder / "config.json").read_text())["model_type"] == "llama"


def converted(folder: Path, cache: Path) -> Path:
    """The model in CTranslate2's format. It is made once."""
    path = cache / "ctranslate2"
    if not path.exists():
        partial = path.with_suffix(".partial")
        converter = ctranslate2.converters.TransformersConverter(str(folder), load_as_float16=True)
        converter.convert(str(partial), quantization="float16", force=True)  # It is widened or rounded as it loads.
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
        self.workload = workload
        self.replicas = replicas

    def warm_up(self) -> None:
        self._generate([self._tokens[5:7]] * self.workload.requests, 1)

    def tokens_per_second(self, prompts: list[list[int]]) -> float:
        batch = [[self._tokens[token] for token in prompt] for prompt in prompts]
        start = time.perf_counter()
        self._generate(batch, self.workload.output_tokens)
        return counted_tokens(self.workload) / (time.perf_counter() - start)

    def close(self) -> None:
        del self._generator

    def _generate(self, batch: list[list[str]], count: int) -> None:
        results = self._generator.generate_batch(
            batch,
            max_batch_size=ceil_div(len(batch), self.replicas),
            max_length=count,
            min_length=count,
            include_prompt_in_result=False,
        )
        if {len(result.sequences_ids[0]) for result in results} != {count}:
            raise RuntimeError(f"CTranslate2 did not generate {count} tokens")
