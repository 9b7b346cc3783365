"""Chooses one output's next token. How it does so never depends on the other requests in the step."""

from collections.abc import Set

import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.decoding.distribution import (
    Truncation,
    accept_or_redraw,
    draw_from_candidates,
    draw_from_logits,
    probabilities_of,
    stream_key,
    uniforms,
)
from tokenplane_engine.decoding.grammar import Constraint
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.scheduling.tree import Proposal


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        *,
        seed: int,
        index: int,
        prompt_length: int,
        stops: Set[int],
        paths: Set[SamplingMode],
        constraint: Constraint | None = None,
        placeholders: int = 0,
    ) -> None:
        """`params` has a temperature, and `paths` are those that the device runs. `placeholders` lead the tokens."""
        self._params = params
        self._placeholders = placeholders
        self._key = stream_key(seed, index)
        self._prompt_length = prompt_length
        self._stops = list(stops)
        self._constraint = constraint.copy() if constraint and index else constraint
        self._greedy = not params.temperature or params.top_k == 1
        self.rule = Truncation(
            temperature=1.0 if self._greedy else min(max(params.temperature or 1, 1e-6), 1e6),
            top_k=max(params.top_k or 0, 0),
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
        )
        repeats = params.repetition_penalty not in (None, 1)
        edits = repeats or params.presence_penalty or params.frequency_penalty or params.logit_bias or constraint
        wanted = SamplingMode.ARGMAX if self._greedy else SamplingMode.TOP_K
        self.path = wanted if wanted in paths and not edits and not beam_widths(params) else SamplingMode.LOGITS
        """What each step must compute."""
        self.wants_random_guesses = not self._greedy and params.seed is None
        """A seeded output must not depend on what was guessed, so it only takes guesses that equal its own draws."""

    def guess(self, ids: Array, probabilities: list[float], position: int) -> tuple[int, Proposal]:
        """Draw a guess from a drafter's likeliest tokens, which have these probabilities at our temperature."""
        with np.errstate(divide="ignore"):
            shares = probabilities_of(np.log(probabilities), self.rule._replace(temperature=1.0))
        sums = np.cumsum(shares)
        drawn = np.searchsorted(sums, uniforms(~self._key, position)[0] * sums[-1], side="right")
        return int(ids[drawn]), dict(zip(ids.tolist(), shares.tolist(), strict=True))

    def verify(self, tokens: list[int], results: StepResults, row: int, guess: int, proposal: Proposal) -> int:
        """As `choose`, but leaning towards a `guess` in the way that keeps the distribution."""
        target = probabilities_of(self.edit(results.logits(row), tokens), self.rule)
        return accept_or_redraw(target, guess, proposal, uniforms(self._key, len(tokens)))

    def choose(self, tokens: list[int], results: StepResults, row: int) -> int:
        path = SamplingMode.LOGITS if len(tokens) - self._prompt_length < self._params.min_tokens else self.path
        if path is SamplingMode.LOGITS:
            logits = self.edit(results.logits(row), tokens)
            if self._greedy:
                return int(logits.argmax())
            return draw_from_logits(logits, self.rule, uniforms(self._key, len(tokens)))
        best = results.best(row)
        if path is SamplingMode.ARGMAX:
            return best
        ids, probabilities = results.candidates(row)
        draws = uniforms(self._key, len(tokens))
        return draw_from_candidates(ids, probabilities, self.rule, draws, lambda: results.logits(row))

    def edit(self, logits: Array, tokens: list[int]) -> Array:
        """Apply the penalties, the bias, the grammar and `min_tokens`, in place."""
        params, output = self._params, tokens[self._prompt_length :]
        if (penalty := params.repetition_penalty or 1) != 1:
            seen = np.array(tokens[self._placeholders :], np.intp)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if output and (params.presence_penalty or params.frequency_penalty):
            ids, counts = np.unique(output, return_counts=True)
            logits[ids] -= params.presence_penalty + params.frequency_penalty * counts
        if params.logit_bias:
            logits[list(params.logit_bias)] += list(params.logit_bias.values())
        if self._constraint:
            self._constraint.mask(logits, output)
        if len(output) < params.min_tokens:
            if len(self._stops) == len(logits):
                raise InvalidInputError("min_tokens cannot be met: every token is a stop token")
            stops, logits[self._stops] = logits[self._stops], -np.inf
            if logits.max() == -np.inf:  # The grammar has ended, and so must the output.
                logits[self._stops] = stops
        return logits
