"""Runs a row through the public `LLM` API, and finds the steps of it that are in a steady state."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.host.driver import Driver, Step
from benchmarks.host.rows import ORDINARY_TOKENS, Row
from tokenplane_engine import LLM, RequestOutput, SamplingParams

_PROMPT_LENGTHS = range(200, 700)
_MARGIN = 4
"""Steps left out after the last prefill, and before the first request ends."""
_TURNOVER_START = 32
"""The steps in which the batch fills."""
_READ_SECONDS = 0.05


class Workload:
    def __init__(self, llm: LLM, driver: Driver, row: Row, steps: int) -> None:
        self._llm = llm
        self._driver = driver
        self._row = row
        self._steps = steps
        self._start = _TURNOVER_START if row.has_turnover else _MARGIN

    @property
    def window(self) -> range:
        """The numbers of the steps that are measured, as the last run found them."""
        return range(self._start, self._start + self._steps)

    def run(self, random: np.random.Generator, on_step: Callable[[int], None] | None = None) -> list[Step]:
        """Return the steps of the window, and the one after them."""
        if self._row.has_turnover:
            steps = self._generate(random, self._varied_lengths(), on_step)
            return steps[self.window.start : self.window.stop + 1]
        while True:
            length = self.window.stop + 2 * _MARGIN
            steps = self._generate(random, [length] * self._row.batch, on_step)
            # The last request to start ends `length` steps later. The first one ends at step `length`.
            self._start = len(steps) - length + _MARGIN
            if self.window.stop + _MARGIN <= length:
                return steps[self.window.start : self.window.stop + 1]

    def _varied_lengths(self) -> list[int]:
        """Outputs of 128 tokens on average. The first batch is under way, and the queue outlasts the window."""
        random, batch = np.random.default_rng(0), self._row.batch
        under_way = random.integers(1, 129, batch)
        queued = random.integers(64, 193, 3 * batch * self.window.stop // 256)
        return [*under_way.tolist(), *queued.tolist()]

    def _generate(
        self, random: np.random.Generator, lengths: list[int], on_step: Callable[[int], None] | None
    ) -> list[Step]:
        """The prompts have the same lengths in each run, and new tokens, so that none is found in the cache."""
        sizes = np.random.default_rng(0).choice(_PROMPT_LENGTHS, len(lengths))
        prompts = [random.integers(ORDINARY_TOKENS, size=size).tolist() for size in sizes]
        params = [SamplingParams(max_tokens=length, ignore_eos=True, **self._row.sampling) for length in lengths]
        before = self._llm.stats().steps
        self._driver.start(self._row.device_ms, on_step)
        outputs = self._stream(prompts, params) if self._row.is_streamed else self._llm.generate(prompts, params)
        steps = self._driver.steps()
        if len(steps) != (counted := self._llm.stats().steps - before):
            raise RuntimeError(f"the engine ran {counted} steps, but the driver recognised {len(steps)}")
        _check(outputs, lengths)
        return steps

    def _stream(self, prompts: list[list[int]], params: list[SamplingParams]) -> list[RequestOutput]:
        handles = [self._llm.submit(prompt, each) for prompt, each in zip(prompts, params, strict=True)]
        while not all(handle.done() for handle in handles):
            time.sleep(_READ_SECONDS)
            for handle in handles:
                handle.poll()
        return [handle.result() for handle in handles]


def _check(outputs: list[RequestOutput], lengths: list[int]) -> None:
    """Refuse a run in which the engine did less than it would with a real model."""
    completions = [output.outputs[0] for output in outputs]
    if [len(completion.token_ids) for completion in completions] != lengths:
        raise RuntimeError("some outputs are not of the length that was asked for")
    longest = max(completions, key=lambda completion: len(completion.token_ids))
    if len(set(longest.token_ids)) < _MARGIN or not longest.text:
        raise RuntimeError("the outputs are not varied text: the engine reads a buffer that backend.py does not fill")
