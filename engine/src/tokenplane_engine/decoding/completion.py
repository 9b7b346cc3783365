"""Tracks one output as it grows: its tokens, text and log-probabilities, and why it ends."""

from collections.abc import Callable

from tokenplane_engine.decoding.distribution import log_probabilities
from tokenplane_engine.decoding.output_text import OutputText
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.outputs import CompletionOutput, Logprobs, Piece
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence
from tokenplane_engine.scheduling.tree import Proposal


class Completion:
    """Generates one of a request's `n` outputs, and streams its pieces to `emit` if that is given."""

    def __init__(
        self,
        sequence: TokenSequence,
        params: SamplingParams,
        *,
        index: int,
        sampler: Sampler,
        max_length: int,
        text: OutputText,
        emit: Callable[[Piece], None] | None,
    ) -> None:
        self.sequence = sequence
        self.sampler = sampler
        self.finish_reason: str | None = None
        self.max_length = max_length
        self._params = params
        self._index = index
        self._prompt_length = len(sequence.tokens)
        self._text = text
        self._emit = emit
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] | None = None if params.logprobs is None else []

    def advance(self, results: StepResults, row: int, drawn: tuple[int, Proposal] | None = None) -> int:
        """Choose a token from one row of logits, append it, and return it.

        `drawn` is a draft token that was drawn at random, with the distribution that it came from. It is tried first.
        """
        sequence = self.sequence
        tokens = sequence.tokens
        if drawn:
            token = self.sampler.verify(tokens, results, row, *drawn)
        else:
            token = self.sampler.choose(tokens, results, row)
        if self._logprobs is not None:
            self._logprobs.append(log_probabilities(results.logits(row), token, self._params.logprobs or 0))
        sequence.append(token)
        self._add(self._text.push(token, is_last=len(tokens) >= self.max_length), [token])
        return token

    def cancel(self) -> None:
        """End the output where it stands."""
        self._add(self._text.finish("cancelled"), [])

    def output(self) -> CompletionOutput:
        """Return the whole output, which must have ended."""
        assert self.finish_reason is not None
        return CompletionOutput(
            index=self._index,
            text="".join(self._texts),
            token_ids=self.sequence.tokens[self._prompt_length :],
            logprobs=self._logprobs,
            finish_reason=self.finish_reason,
        )

    def _add(self, text: str, tokens: list[int]) -> None:
        """Store the text that the newest `tokens` made final, and emit both as a piece."""
        reason = self._text.finish_reason
        self.finish_reason = reason
        self._texts.append(text)
        if self._emit:
            logprobs = None if self._logprobs is None else self._logprobs[len(self._logprobs) - len(tokens) :]
            self._emit(Piece(index=self._index, text=text, token_ids=tokens, logprobs=logprobs, finish_reason=reason))
