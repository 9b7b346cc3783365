"""The strategy of beam search. With one width it gives what transformers gives."""

from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.distribution import likeliest, log_probabilities, log_total
from tokenplane_engine.decoding.output_text import OutputText
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.decoding.strategy import Changes
from tokenplane_engine.outputs import CompletionOutput, Logprobs, Piece
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence


class Hypothesis(NamedTuple):
    total: float
    """The sum of its tokens' log-probabilities, after penalties and biases."""
    tokens: list[int]
    logprobs: list[Logprobs]
    text: str
    decoder: OutputText
    """It holds what may follow `text`, and says why the beam ended."""


class Offer(NamedTuple):
    """A beam's bid to go on with `token`."""

    total: float
    parent: TokenSequence
    token: int
    logprobs: list[Logprobs]


class BeamSearch:
    """Beams need not share a step. Each makes its offers when its logits come, and the last one settles them."""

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
        self._most_tokens = max_length - sequence.prompt_length
        self._emit = emit
        self._beams = {sequence: Hypothesis(0.0, [], [], "", text)}
        self._offers: dict[TokenSequence, list[Offer]] = {}
        self._finished: list[Hypothesis] = []  # The best first.

    def sampler(self, sequence: TokenSequence) -> Sampler:
        return self._sampler

    def room(self, sequence: TokenSequence) -> int:
        return 0

    def take(self, slot: BatchEntry, rows: range, results: StepResults, changes: Changes) -> None:
        sequence, wanted = slot.sequence, self._params.logprobs
        width = self._widths[min(slot.generation_step, len(self._widths) - 1)]
        logits = results.logits(slot.first_output + slot.prompt_rows)
        scores, total = self._sampler.edit(logits - log_total(logits), sequence.tokens), self._beams[sequence].total
        # Enough that `width` go on, even if every stop token is among the best.
        tokens = likeliest(scores, min(len(scores), width * max(2, 1 + len(self._stops)))).tolist()
        top = {} if wanted is None else log_probabilities(logits, tokens[0], wanted, also=tokens)
        self._offers[sequence] = [
            Offer(total + float(scores[token]), sequence, token, [_first(top, token, wanted or 0)] if top else [])
            for token in tokens
            if scores[token] > -np.inf
        ]
        if len(self._offers) == len(self._beams):
            self._settle(width, slot.generation_step + 1, changes)

    def cancel(self) -> None:
        beams = self._beams.values()
        self._keep_best([beam._replace(text=beam.text + beam.decoder.finish("cancelled")) for beam in beams])
        self._announce()

    def outputs(self) -> list[CompletionOutput]:
        return [
            CompletionOutput(
                index=index,
                text=beam.text,
                token_ids=beam.tokens,
                logprobs=None if self._params.logprobs is None else beam.logprobs,
                finish_reason=beam.decoder.finish_reason or "cancelled",
                score=self._score(beam),
            )
            for index, beam in enumerate(self._finished)
        ]

    def _settle(self, width: int, length: int, changes: Changes) -> None:
        offers = sorted((offer for beam in self._beams for offer in self._offers[beam]), key=lambda o: -o.total)
        going_on: list[tuple[TokenSequence, Hypothesis]] = []
        ending = []
        for rank, (total, parent, token, logprobs) in enumerate(offers):
            if len(going_on) == width or (length == self._most_tokens and rank == width):
                break
            before = self._beams[parent]
            decoder = before.decoder.branch()
            text = before.text + decoder.push(token, is_last=length == self._most_tokens)
            beam = Hypothesis(total, [*before.tokens, token], before.logprobs + logprobs, text, decoder)
            if not decoder.finish_reason:
                going_on.append((parent, beam))
            elif rank < width:
                ending.append(beam)
        self._keep_best(ending)
        full = len(self._finished) == self._widths[-1]
        if going_on and full and self._score(going_on[0][1]) <= self._score(self._finished[-1]):
            going_on = []  # As in transformers, a beam is taken never to raise its score.
        changes.tokens += len(going_on) + len(ending)
        changes.ended += self._beams
        self._beams, self._offers = {}, {}
        for parent, beam in going_on:
            child = parent.branch()
            child.append(beam.tokens[-1])
            self._beams[child] = beam
            changes.forks.append((parent, child))
        if not going_on:
            self._announce()

    def _keep_best(self, more: list[Hypothesis]) -> None:
        self._finished = sorted(self._finished + more, key=self._score, reverse=True)[: self._widths[-1]]

    def _score(self, beam: Hypothesis) -> float:
        return float(beam.total / max(1, len(beam.tokens)) ** self._params.length_penalty)

    def _announce(self) -> None:
        """No token is certain before the end, so a stream gets each beam whole."""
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
                )
            )


def _first(known: Logprobs, token: int, count: int) -> Logprobs:
    """`token`'s entry, then the `count` likeliest."""
    return {token: known[token]} | dict(sorted(known.items(), key=lambda entry: (-entry[1], entry[0]))[:count])
