"""The strategy of beam search. With one width it gives what transformers gives."""

from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from tokenplane_engine.decoding.batch import Slot
from tokenplane_engine.decoding.distribution import likeliest, log_probabilities, log_total
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.decoding.strategy import Changes
from tokenplane_engine.outputs import CompletionOutput, Logprobs, Piece
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import Sequence
from tokenplane_engine.text.detokenizer import Detokenizer, StopStrings


class Hypothesis(NamedTuple):
    total: float
    """The sum of its tokens' log-probabilities, after penalties and biases."""
    tokens: list[int]
    logprobs: list[Logprobs]
    finish_reason: str = "cancelled"


class Offer(NamedTuple):
    """A beam's bid to go on with `token`."""

    total: float
    parent: Sequence
    token: int
    logprobs: list[Logprobs]


class BeamSearch:
    """Beams need not share a step. Each makes its offers when its logits come, and the last one settles them."""

    def __init__(
        self,
        sequence: Sequence,
        params: SamplingParams,
        *,
        sampler: Sampler,
        stops: Set[int],
        max_length: int,
        detokenizer: Callable[[], Detokenizer],
        emit: Callable[[Piece], None] | None,
    ) -> None:
        self._sampler = sampler
        self._params = params
        self._widths = beam_widths(params)
        self._stops = stops
        self._most_tokens = max_length - sequence.prompt_length
        self._detokenizer = detokenizer
        self._emit = emit
        self._beams = {sequence: Hypothesis(0.0, [], [])}
        self._offers: dict[Sequence, list[Offer]] = {}
        self._finished: list[Hypothesis] = []  # The best first.

    def sampler(self, sequence: Sequence) -> Sampler:
        return self._sampler

    def room(self, sequence: Sequence) -> int:
        return 0

    def take(self, slot: Slot, rows: range, results: StepResults, changes: Changes) -> None:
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
        self._keep_best(list(self._beams.values()))
        self._announce()

    def outputs(self) -> list[CompletionOutput]:
        return [
            CompletionOutput(
                index=index,
                text=self._text(beam.tokens)[0],
                token_ids=beam.tokens,
                logprobs=None if self._params.logprobs is None else beam.logprobs,
                finish_reason=beam.finish_reason,
                score=self._score(beam),
            )
            for index, beam in enumerate(self._finished)
        ]

    def _settle(self, width: int, length: int, changes: Changes) -> None:
        offers = sorted((offer for beam in self._beams for offer in self._offers[beam]), key=lambda o: -o.total)
        going_on: list[tuple[Sequence, Hypothesis]] = []
        ending = []
        for rank, (total, parent, token, logprobs) in enumerate(offers):
            if len(going_on) == width or (length == self._most_tokens and rank == width):
                break
            beam = Hypothesis(total, [*self._beams[parent].tokens, token], self._beams[parent].logprobs + logprobs)
            stopped = token in self._stops or (self._params.stop and self._text(beam.tokens)[1])
            if not stopped and length < self._most_tokens:
                going_on.append((parent, beam))
            elif rank < width:
                ending.append(beam._replace(finish_reason="stop" if stopped else "length"))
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

    def _text(self, tokens: list[int]) -> tuple[str, bool]:
        """The text up to a stop token or a stop string, and whether it had such a string."""
        tokens = tokens[:-1] if tokens and tokens[-1] in self._stops else tokens
        detokenizer, least = self._detokenizer(), self._params.min_tokens
        head, tail = detokenizer.push(tokens[:least], final=False), detokenizer.push(tokens[least:], final=True)
        stops = StopStrings(self._params.stop)
        return head + stops.push(tail, final=True), stops.found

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
