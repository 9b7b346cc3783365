"""One output as it grows: its tokens, text and log-probabilities, and why it ends."""

from collections.abc import Callable, Set

from tokenplane_engine.decoding.distribution import log_probabilities
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.outputs import CompletionOutput, Logprobs, Piece
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import Sequence
from tokenplane_engine.scheduling.tree import Proposal
from tokenplane_engine.text.detokenizer import Detokenizer, StopStrings


class Completion:
    def __init__(
        self,
        sequence: Sequence,
        params: SamplingParams,
        *,
        index: int,
        sampler: Sampler,
        stops: Set[int],
        max_length: int,
        detokenizer: Detokenizer,
        emit: Callable[[Piece], None] | None,
    ) -> None:
        """With no `emit` and no stop string, the text is only made once, at the end."""
        self.sequence = sequence
        self.sampler = sampler
        self.finish_reason: str | None = None
        self.max_length = max_length
        self._params = params
        self._index = index
        self._stops = stops
        self._prompt_length = self._flushed = len(sequence.tokens)
        self._detokenizer = detokenizer
        self._stop_strings = StopStrings(params.stop) if params.stop else None
        self._emit = emit
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] | None = None if params.logprobs is None else []

    def advance(self, results: StepResults, row: int, guess: tuple[int, Proposal] | None = None) -> int:
        """Choose a token from one row of logits, and add it. A `guess` that was drawn at random is tried first."""
        sequence, params = self.sequence, self._params
        tokens = sequence.tokens
        token = (
            self.sampler.verify(tokens, results, row, *guess) if guess else self.sampler.choose(tokens, results, row)
        )
        if self._logprobs is not None:
            self._logprobs.append(log_probabilities(results.logits(row), token, params.logprobs or 0))
        sequence.append(token)
        if token in self._stops:
            self.finish_reason = "stop"
        elif len(tokens) >= self.max_length:
            self.finish_reason = "length"
        if self.finish_reason or self._emit or self._stop_strings:
            self._flush()
        return token

    def cancel(self) -> None:
        self.finish_reason = "cancelled"
        self._flush()

    def output(self) -> CompletionOutput:
        assert self.finish_reason is not None
        return CompletionOutput(
            index=self._index,
            text="".join(self._texts),
            token_ids=self.sequence.tokens[self._prompt_length :],
            logprobs=self._logprobs,
            finish_reason=self.finish_reason,
        )

    def _flush(self) -> None:
        """Turn the new tokens into text, look for a stop string in it, and emit a piece."""
        tokens, final = self.sequence.tokens, self.finish_reason is not None
        new, done = tokens[self._flushed :], self._flushed - self._prompt_length
        self._flushed = len(tokens)
        text = self._detokenizer.push(new[:-1] if self.finish_reason == "stop" else new, final=final)
        if self._stop_strings and len(tokens) - self._prompt_length > self._params.min_tokens:
            text = self._stop_strings.push(text, final=final)
            if self._stop_strings.found:
                self.finish_reason = "stop"
        self._texts.append(text)
        if self._emit:
            logprobs = None if self._logprobs is None else self._logprobs[done:]
            self._emit(
                Piece(index=self._index, text=text, token_ids=new, logprobs=logprobs, finish_reason=self.finish_reason)
            )
