"""Tracks one output as it grows: its tokens, text and log-probabilities, and why it ends."""

from collections.abc import Callable

from tokenplane_engine.decoding.output_text import OutputText
from tokenplane_engine.decoding.sampler import Sampler, read_logprobs
from tokenplane_engine.outputs import CompletionOutput, Logprobs, Piece
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence
from tokenplane_engine.scheduling.tree import Proposal

_TOKENS_AT_ONCE = 32
"""Text that is neither streamed nor searched for stop strings is made from so many tokens at a time."""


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
        self._stop_tokens = text.stop_tokens
        self._lag = 1 if emit or text.has_stop_strings else _TOKENS_AT_ONCE
        self._decoded = self._prompt_length  # The tokens before this have given their text.
        self._due = 0  # The length at which the next text is made.
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []

    def choose(self, results: StepResults, row: int, drawn: tuple[int, Proposal] | None = None) -> int:
        """Choose the next token from one row of a step's results.

        `drawn` is a draft token that was drawn at random, with the distribution that it came from. It is tried first.
        """
        if drawn:
            return self.sampler.verify(self.sequence.tokens, results, row, *drawn)
        return self.sampler.choose(self.sequence.tokens, results, row)

    def advance(self, token: int, results: StepResults, row: int) -> None:
        """Append a token that was chosen from that row."""
        if self.logprobs is not None:
            self.logprobs.append(read_logprobs(results, row, token, self._params.logprobs or 0, self.sampler.settings))
        self.sequence.append(token)
        self.settle(token)

    def settle(self, token: int) -> bool:
        """Make `token` the sequence's last, in place of a pending one. Return whether that ends the output."""
        tokens = self.sequence.tokens
        tokens[-1] = token
        length = len(tokens)
        if length < self._due and token not in self._stop_tokens:
            return False
        if self._decoded < length - 1:
            self._texts.append(self._text.push_many(tokens[self._decoded : -1]))
        self._decoded = length
        self._due = min(length + self._lag, self.max_length)
        text = self._text.push(token, is_last=length >= self.max_length)
        self.finish_reason = reason = self._text.finish_reason
        self._texts.append(text)
        if self._emit:
            logprobs = self.logprobs and self.logprobs[-1:]
            self._emit(self._piece(text, [token], logprobs))
        return reason is not None

    def cancel(self) -> None:
        """End the output where it stands."""
        self.sequence.drop_pending()
        if undecoded := self.sequence.tokens[self._decoded :]:
            self._texts.append(self._text.push_many(undecoded))
        text = self._text.finish("cancelled")
        self.finish_reason = self._text.finish_reason
        self._texts.append(text)
        if self._emit:
            logprobs: list[Logprobs] | None = None if self.logprobs is None else []
            self._emit(self._piece(text, [], logprobs))

    def output(self) -> CompletionOutput:
        """Return the whole output, which must have ended."""
        assert self.finish_reason is not None
        return CompletionOutput(
            index=self._index,
            text="".join(self._texts),
            token_ids=self.sequence.tokens[self._prompt_length :],
            logprobs=self.logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self._text.stop_reason,
        )

    def _piece(self, text: str, token_ids: list[int], logprobs: list[Logprobs] | None) -> Piece:
        return Piece(
            index=self._index,
            text=text,
            token_ids=token_ids,
            logprobs=logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self._text.stop_reason,
        )
