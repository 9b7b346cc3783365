"""Chooses one output's next token. How it does so never depends on the other requests in the step."""

import struct
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.decoding.distribution import (
    GOLDEN_GAMMA,
    Ranking,
    Truncation,
    accept_or_redraw,
    draw_from_candidates,
    log_probabilities,
    probabilities_of,
    stream_key,
    uniforms,
)
from tokenplane_engine.decoding.edits import Edits
from tokenplane_engine.outputs import Logprobs
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.scheduling.tree import Proposal

MAX_DEVICE_LOGPROBS = 20
"""The likeliest tokens that the device scores. For more, the host reads the row of logits."""

_FLOATS = struct.Struct("=6f")
_KEY = struct.Struct("<Q")


class RowSettings(NamedTuple):
    """What a step must compute from one row of logits. The defaults ask for nothing."""

    mode: SamplingMode = SamplingMode.LOGITS
    """The selection that ends the step's trace."""
    temperature: float = 1.0
    """For `TopK`."""
    logprobs: int = -1
    """For `LogProbabilities`."""
    is_sampled: bool = False
    """Whether it needs `Sample`. The other fields are for that kernel."""
    floats: bytes = _FLOATS.pack(0, 1, 0, 1, 0, 0)
    top_k: int = 0
    key: bytes = _KEY.pack(0)
    edits: Edits | None = None


def scored_on_device(count: int | None, *, device_samples: bool) -> int:
    """Return `RowSettings.logprobs` for a request that wants the `count` likeliest tokens."""
    return count if device_samples and count is not None and count <= MAX_DEVICE_LOGPROBS else -1


def read_logprobs(results: StepResults, row: int, token: int, count: int, settings: RowSettings) -> Logprobs:
    """Return the log-probabilities of `token` and of the `count` likeliest tokens, from the device if it has them."""
    if settings.logprobs >= 0:
        scores = results.log_probabilities()[row]
        if next(iter(scores)) == token:
            return scores.copy()  # A request's outputs may start from one row.
    return log_probabilities(results.logits(row), token, count)


class Sampler:
    """Holds one output's sampling settings and random numbers. It has the device draw, or else draws on the host."""

    def __init__(
        self,
        params: SamplingParams,
        edits: Edits,
        *,
        seed: int,
        index: int,
        modes: Set[SamplingMode],
        device_samples: bool,
    ) -> None:
        """Prepare to sample a request's output `index`.

        `params` must have a temperature. `modes` are the selections that the device runs, and `device_samples` says
        whether it runs `Sample` too.
        """
        self.edits = edits
        self._key = stream_key(seed, index)
        self._greedy = not params.temperature or params.top_k == 1
        self.rule = Truncation(
            temperature=1.0 if self._greedy else min(max(params.temperature or 1, 1e-6), 1e6),
            top_k=max(params.top_k or 0, 0),
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
        )
        self._on_device = device_samples and not beam_widths(params)
        if self._on_device:
            self.settings = self._for_device(params)
        else:
            self.settings = RowSettings(self._host_mode(params, modes), self.rule.temperature)
        has_token = self._on_device or (self.settings.mode is SamplingMode.ARGMAX and not edits.shortest)
        self.needs_logits = not has_token or (params.logprobs is not None and self.settings.logprobs < 0)
        """Whether the host must read more of a step than each token and its log-probabilities."""
        self.wants_random_drafts = not self._greedy and params.seed is None
        """Whether draft tokens should be drawn at random and verified by rejection sampling.

        A seeded output must not depend on the draft, so it accepts only draft tokens that equal its own draws.
        """

    def draw_draft(self, ids: Array, probabilities: list[float], position: int) -> tuple[int, Proposal]:
        """Draw a draft token from a drafter's likeliest tokens. Return it with the distribution that it came from.

        `probabilities` must already be at this sampler's temperature.
        """
        with np.errstate(divide="ignore"):
            shares = probabilities_of(np.log(probabilities), self.rule._replace(temperature=1.0))
        sums = np.cumsum(shares)
        drawn = np.searchsorted(sums, uniforms(~self._key, position)[0] * sums[-1], side="right")
        return int(ids[drawn]), dict(zip(ids.tolist(), shares.tolist(), strict=True))

    def verify(self, tokens: list[int], results: StepResults, row: int, draft_token: int, proposal: Proposal) -> int:
        """Choose the next token, accepting `draft_token` as often as the target distribution allows."""
        target = probabilities_of(self.edits.apply(results.logits(row), tokens), self.rule)
        return accept_or_redraw(target, draft_token, proposal, uniforms(self._key, len(tokens)))

    def choose(self, tokens: list[int], results: StepResults, row: int) -> int:
        """Choose the token that follows `tokens`, from one row of a step's results."""
        if self._on_device:
            return results.token(row)
        if self._reads_logits(tokens):
            return self._draw_on_host([self], tokens, results.logits(row))[0]
        best = results.token(row)
        if self.settings.mode is SamplingMode.ARGMAX:
            return best
        ids, probabilities = results.candidates(row)
        uniform, _ = uniforms(self._key, len(tokens))
        return draw_from_candidates(ids, probabilities, self.rule, uniform, lambda: results.logits(row))

    def choose_for(self, siblings: Sequence["Sampler"], prompt: list[int], results: StepResults, row: int) -> list[int]:
        """Choose the first tokens of a request's other outputs. The device draws once from a row, so the host does."""
        if self._on_device and self._greedy:
            return [results.token(row)] * len(siblings)
        if self._on_device or self._reads_logits(prompt):
            return siblings[0]._draw_on_host(siblings, prompt, results.logits(row))
        return [sibling.choose(prompt, results, row) for sibling in siblings]

    def _reads_logits(self, tokens: list[int]) -> bool:
        return self.settings.mode is SamplingMode.LOGITS or len(tokens) < self.edits.shortest

    def _draw_on_host(self, samplers: Sequence["Sampler"], tokens: list[int], logits: Array) -> list[int]:
        """Draw once for each of `samplers`, which differ from this one only in their random numbers."""
        logits = self.edits.apply(logits, tokens)
        if self._greedy:
            return [int(logits.argmax())] * len(samplers)
        ranking = Ranking(logits, self.rule)
        return [ranking.draw(uniforms(sampler._key, len(tokens))[0]) for sampler in samplers]

    def _for_device(self, params: SamplingParams) -> RowSettings:
        rule, edits = self.rule, self.edits
        has_edits = edits.are_lasting or edits.shortest > 0
        top_p = max(rule.top_p, 1e-30)  # A smaller one would be 0 in float32, and keeps the same one token.
        return RowSettings(
            mode=SamplingMode.ARGMAX,
            logprobs=scored_on_device(params.logprobs, device_samples=True),
            is_sampled=has_edits or not self._greedy,
            floats=_FLOATS.pack(0 if self._greedy else rule.temperature, top_p, rule.min_p, *edits.penalties),
            top_k=min(rule.top_k, edits.vocab_size),
            # The kernel's counter is the position of the row, and the host's is that of the token after it.
            key=_KEY.pack((self._key + GOLDEN_GAMMA) % 2**64),
            edits=edits if has_edits else None,
        )

    def _host_mode(self, params: SamplingParams, modes: Set[SamplingMode]) -> SamplingMode:
        """Return the cheapest of `modes` that serves this output. Editing logits needs the whole row."""
        if self.edits.are_lasting or beam_widths(params):
            return SamplingMode.LOGITS
        cheapest = SamplingMode.ARGMAX if self._greedy else SamplingMode.TOP_K
        return cheapest if cheapest in modes else SamplingMode.LOGITS
