"""The process that holds Tokenplane. It times through the public interface alone, which earlier commits have too."""

import time
from pathlib import Path
from typing import Any

import tokenplane_engine
from benchmarks.speed.process import serve
from tokenplane_engine import LLM, SamplingParams


class Worker:
    def load(self, model: str, threads: int, quantization: str | None, packages: str | None) -> None:
        """`packages` is the folder that an earlier commit must come from."""
        if packages and not Path(tokenplane_engine.__file__).is_relative_to(packages):
            raise RuntimeError(f"the engine comes from {tokenplane_engine.__file__}, and not from {packages}")
        self._llm = LLM(model, backend="cpu", threads=threads, quantization=quantization)
        self._generate([[1]], 2)

    def seconds(self, workload: dict[str, Any], prompts: list[list[int]]) -> float:
        outputs = workload["output_tokens"]
        if workload["decode_only"] and workload["prompt_tokens"] > 1:
            self._generate(prompts, 1)  # This puts the prompt in the prefix cache.
        before, start = self._llm.stats(), time.perf_counter()
        self._generate(prompts, outputs)
        seconds, after = time.perf_counter() - start, self._llm.stats()
        prefilled = 1 if workload["decode_only"] else workload["prompt_tokens"]
        asked, computed = len(prompts) * (prefilled + outputs - 1), after.computed_tokens - before.computed_tokens
        if computed != asked:
            raise RuntimeError(f"the engine computed {computed} tokens, where the workload has {asked}")
        return seconds

    def peaks(self) -> dict[str, float]:
        peaks = self._llm.device.measure_peaks()
        return {"read_bytes_per_second": peaks.read_bytes_per_second, "flops": peaks.flops}

    def cost_per_token(self, workload: dict[str, Any]) -> float:
        from tokenplane_engine.frontends import measure  # An earlier commit may lack it, and is never asked.

        return measure.cost_per_token(self._llm, measure.Workload(**workload))

    def _generate(self, prompts: list[list[int]], tokens: int) -> None:
        params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=tokens, ignore_eos=True)
        self._llm.generate(prompts, params)


if __name__ == "__main__":
    serve(Worker())
