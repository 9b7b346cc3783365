"""Implements beam search. With a constant width, it gives the same beams as transformers."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.distribution import likeliest, log_probabilities, log_total
from tokenplane_engine.decoding.output_text import OutputText
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.decoding.strategy import Changes
from tokenplane_engine.outputs import CompletionOutput, Logprobs, Piece
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence


class Hypothesis(NamedTuple):
    """Holds one beam's output so far."""

    total: float
    """The sum of its tokens' log-probabilities, after penalties and biases."""
    tokens: list[int]
    logprobs: list[Logprobs]
    text: str
    output_text: OutputText
    """Holds back the text that may yet follow `text`, and knows why the beam ended."""


class Candidate(NamedTuple):
    """Proposes to extend the beam `parent` with `token`."""

    total: float
    parent: TokenSequence
    token: int
    logprobs: list[Logprobs]


class BeamSearch:
    """Decodes one request by beam search, as a `Strategy`.

    The beams need not run in the same step. Each lists its candidates when its logits come, and the next beams are
    selected once every beam has done so.
    """

    def __init__(
        self,
        sequence: TokenSequence,
        params: SamplingParams,
        *,
        sampler: Sampler,
        stops: Set[int],
        max_length: int,
        text: OutputText,
        emit: Callable[[Piece], None] | None,
    ) -> None:
        self._sampler = sampler
        self._params = params
        self._widths = beam_widths(params)
        self._stops = stops
        self._max_tokens = max_length - sequence.prompt_length
        self._emit = emit
        self._beams = {sequence: Hypothesis(0.0, [], [], "", text)}
        self._candidates: dict[TokenSequence, list[Candidate]] = {}
        self._finished: list[Hypothesis] = []  # The best first.

    def sampler(self, sequence: TokenSequence) -> Sampler:
        """Return the sampler that all the beams share."""
        return self._sampler

    def plain_outputs(self) -> Mapping[TokenSequence, Completion]:
        """Return none, because the beams are selected on the host."""
        return {}

    def room(self, sequence: TokenSequence) -> int:
        """Return 0, because beam search accepts no draft tokens."""
        return 0

    def take(self, entry: BatchEntry, rows: range, results: StepResults, changes: Changes) -> None:
        """List one beam's candidates. If it is the last beam to do so, select the next beams."""
        sequence = entry.sequence
        width = self._widths[min(entry.generation_step, len(self._widths) - 1)]
        logits = results.logits(entry.first_output + entry.prompt_rows)
        scores = self._sampler.edits.apply(logits - log_total(logits), sequence.tokens)

        tokens = self._best_tokens(scores, width)
        top_count = self._params.logprobs
        known = {} if top_count is None else log_probabilities(logits, tokens[0], top_count, also=tokens)
        top = dict(sorted(known.items(), key=lambda item: (-item[1], item[0]))[:top_count])

        total = self._beams[sequence].total
        candidates = []
        for token in tokens:
            if scores[token] > -np.inf:
                logprobs = [] if top_count is None else [{token: known[token]} | top]
                candidates.append(Candidate(total + float(scores[token]), sequence, token, logprobs))
        self._candidates[sequence] = candidates
        if len(self._candidates) == len(self._beams):
            self._select_beams(width, entry.generation_step + 1, changes)

    def cancel(self) -> None:
        """End the search, and count the running beams as finished."""
        beams = self._beams.values()
        self._keep_best([beam._replace(text=beam.text + beam.output_text.finish("cancelled")) for beam in beams])
        self._emit_outputs()

    def outputs(self) -> list[CompletionOutput]:
        """Return the finished beams, the best first."""
        return [
            CompletionOutput(
                index=index,
                text=beam.text,
                token_ids=beam.tokens,
                logprobs=None if self._params.logprobs is None else beam.logprobs,
                finish_reason=beam.output_text.finish_reason or "cancelled",
                stop_reason=beam.output_text.stop_reason,
                score=self._score(beam),
            )
            for index, beam in enumerate(self._finished)
        ]

    def _best_tokens(self, scores: Array, width: int) -> list[int]:
        """Return the tokens that may extend one beam, the best first.

        A stop token counts only if it is among the `width` best. Twice `width` others let `width` beams go on, even if
        some complete a stop string.
        """
        ranked: list[int] = likeliest(scores, min(len(scores), 2 * width + len(self._stops))).tolist()
        others = [token for token in ranked[width:] if token not in self._stops]
        return ranked[:width] + others[: 2 * width]

    def _select_beams(self, width: int, length: int, changes: Changes) -> None:
        """Replace the running beams with the best candidates, which have `length` output tokens."""
        running, finished = self._extend_beams(width, is_last=length == self._max_tokens)
        self._keep_best(finished)
        if running and len(self._finished) == self._widths[-1]:
            # As in transformers, assume that a beam's score never rises.
            _, best = running[0]
            if self._score(best) <= self._score(self._finished[-1]):
                running = []

        changes.tokens += len(running) + len(finished)
        changes.ended += self._beams
        self._beams = {}
        self._candidates = {}
        for parent, beam in running:
            child = parent.branch()
            child.append(beam.tokens[-1])
            self._beams[child] = beam
            changes.forks.append((parent, child))
        if not running:
            self._emit_outputs()

    def _extend_beams(
        self, width: int, *, is_last: bool
    ) -> tuple[list[tuple[TokenSequence, Hypothesis]], list[Hypothesis]]:
        """Try the best candidates. Return the beams that go on, with their parents, and those that end."""
        candidates = [candidate for sequence in self._beams for candidate in self._candidates[sequence]]
        candidates.sort(key=lambda candidate: -candidate.total)
        running: list[tuple[TokenSequence, Hypothesis]] = []
        finished = []
        for rank, (total, parent, token, logprobs) in enumerate(candidates):
            if len(running) == width or (is_last and rank == width):
                break
            before = self._beams[parent]
            output_text = before.output_text.branch()
            text = before.text + output_text.push(token, is_last=is_last)
            beam = Hypothesis(total, [*before.tokens, token], before.logprobs + logprobs, text, output_text)
            if not output_text.finish_reason:
                running.append((parent, beam))
            elif rank < width:
                finished.append(beam)
        return running, finished

    def _keep_best(self, more: list[Hypothesis]) -> None:
        self._finished = sorted(self._finished + more, key=self._score, reverse=True)[: self._widths[-1]]

    def _score(self, beam: Hypothesis) -> float:
        return float(beam.total / max(1, len(beam.tokens)) ** self._params.length_penalty)

    def _emit_outputs(self) -> None:
        """Stream each beam as one piece, because no token is certain until the search ends."""
        if self._emit is None:
            return
        for beam in self.outputs():
            self._emit(
                Piece(
                    index=beam.index,
                    text=beam.text,
                    token_ids=beam.token_ids,
                    logprobs=beam.logprobs,
                    finish_reason=beam.finish_reason,
                    stop_reason=beam.stop_reason,
                )
            )
