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
    """Holds one output's sampling settings and random numbers, and applies them to rows of logits."""

    def __init__(
        self,
        params: SamplingParams,
        *,
        seed: int,
        index: int,
        prompt_length: int,
        stops: Set[int],
        modes: Set[SamplingMode],
        constraint: Constraint | None = None,
        placeholders: int = 0,
    ) -> None:
        """Prepare to sample a request's output `index`.

        `params` must have a temperature. `modes` are the sampling modes that the device runs. The first `placeholders`
        tokens of the prompt stand for embeddings, so the repetition penalty skips them.
        """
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
        self.mode = self._choose_mode(modes)
        """What each step must compute from the logits."""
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
        target = probabilities_of(self.edit(results.logits(row), tokens), self.rule)
        return accept_or_redraw(target, draft_token, proposal, uniforms(self._key, len(tokens)))

    def choose(self, tokens: list[int], results: StepResults, row: int) -> int:
        """Choose the token that follows `tokens`, from one row of a step's results."""
        mode = self.mode
        if len(tokens) - self._prompt_length < self._params.min_tokens:
            mode = SamplingMode.LOGITS  # The stop tokens have to be masked.
        if mode is SamplingMode.LOGITS:
            logits = self.edit(results.logits(row), tokens)
            if self._greedy:
                return int(logits.argmax())
            return draw_from_logits(logits, self.rule, uniforms(self._key, len(tokens)))
        best = results.best(row)
        if mode is SamplingMode.ARGMAX:
            return best
        ids, probabilities = results.candidates(row)
        draws = uniforms(self._key, len(tokens))
        return draw_from_candidates(ids, probabilities, self.rule, draws, lambda: results.logits(row))

    def edit(self, logits: Array, tokens: list[int]) -> Array:
        """Apply the penalties, the bias, the grammar and `min_tokens`, in place."""
        params = self._params
        output = tokens[self._prompt_length :]
        penalty = params.repetition_penalty or 1
        if penalty != 1:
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
            self._mask_stop_tokens(logits)
        return logits

    def _mask_stop_tokens(self, logits: Array) -> None:
        if len(self._stops) == len(logits):
            raise InvalidInputError("min_tokens cannot be met: every token is a stop token")
        stop_logits = logits[self._stops]
        logits[self._stops] = -np.inf
        if logits.max() == -np.inf:  # The grammar has ended, and so must the output.
            logits[self._stops] = stop_logits

    def _choose_mode(self, modes: Set[SamplingMode]) -> SamplingMode:
        """Return the cheapest of `modes` that serves this output. Editing logits needs the whole row on the host."""
        params = self._params
        has_penalty = params.repetition_penalty not in (None, 1) or params.presence_penalty or params.frequency_penalty
        if has_penalty or params.logit_bias or self._constraint or beam_widths(params):
            return SamplingMode.LOGITS
        cheapest = SamplingMode.ARGMAX if self._greedy else SamplingMode.TOP_K
        return cheapest if cheapest in modes else SamplingMode.LOGITS
