"""Translates a request to `/v1/completions` into prompts and sampling settings, and formats its outputs."""

from typing import Any

import attrs

from tokenplane_engine.frontends.openai.call import Json, ResponseNames
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.logprobs import LogprobAligner, ScoredToken, completion_logprobs, prompt_entries
from tokenplane_engine.frontends.openai.schema import MAX_CHOICES, CompletionBody
from tokenplane_engine.outputs import Piece
from tokenplane_engine.runtime.request import RequestHandle
from tokenplane_engine.text.detokenizer import Detokenizer
from tokenplane_engine.text.prompts import Prompt
from tokenplane_engine.text.tokenizer import Tokenizer

MAX_ECHOED_LOGPROBS = 1 << 20


class CompletionJob:
    """Checks a completion request, and holds its prompts and their sampling settings."""

    names = ResponseNames("cmpl-", "text_completion", "text_completion")

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer, max_model_len: int) -> None:
        given: Any = body.prompt
        is_several = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = given if is_several else [given]
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"{len(prompts):,} prompts times n {body.n} is over {MAX_CHOICES} choices", "prompt")
        if body.best_of > body.n:
            raise ApiError(400, "best_of above n is not supported", "best_of", "unsupported_value")
        if body.min_tokens > body.max_tokens:
            raise ApiError(400, f"min_tokens {body.min_tokens} is above max_tokens {body.max_tokens}", "min_tokens")
        if body.echo and body.logprobs is not None:
            tokens = sum(min(len(prompt), max_model_len) for prompt in prompts)  # For a text, an upper bound.
            if tokens * body.n * (body.logprobs + 1) > MAX_ECHOED_LOGPROBS:
                message = f"echo could return over {MAX_ECHOED_LOGPROBS:,} log-probabilities: send fewer prompts"
                raise ApiError(400, f"{message}, or lower n or logprobs", "logprobs")
        self.prompts = [
            Prompt(text=prompt) if isinstance(prompt, str) else Prompt(token_ids=prompt) for prompt in prompts
        ]
        self.counts_output = body.max_tokens > 0
        """With `max_tokens` 0 the prompt is only scored, and the one token that the engine makes is thrown away."""
        self.params = body.sampling(
            max_tokens=max(body.max_tokens, 1),
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            json_schema=body.output_schema(),
        )
        self._body = body
        self._tokenizer = tokenizer

    def choice(self, prompt: int, handle: RequestHandle) -> "TextChoice":
        """Return a formatter for one output of the prompt with this index."""
        return TextChoice(self._body, self._tokenizer, self.prompts[prompt].text, handle)


class TextChoice:
    """Formats one continuation, with the echoed prompt and log-probabilities if they were asked for."""

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer, prompt: str | None, handle: RequestHandle) -> None:
        if prompt is None:
            shown = body.echo or body.logprobs is not None
            prompt = tokenizer.decode(handle.prompt_token_ids) if shown else ""
        self._body = body
        self._tokenizer = tokenizer
        self._prompt_length = len(prompt)
        # A program that scores a prompt finds it by counting back from the end, so an echo lists every token.
        self._aligner = LogprobAligner(tokenizer, Detokenizer(tokenizer, handle.prompt_token_ids), keeps_all=body.echo)
        self._echo = prompt if body.echo else ""
        self._echo_tokens: list[ScoredToken] = list(
            zip(handle.prompt_token_ids, handle.prompt_logprobs or (), strict=False)
        )

    def deltas(self, piece: Piece) -> list[Json]:
        """Return the streamed choice for one piece, unless it would be empty."""
        delta = self.whole(piece)
        return [delta] if any(delta.values()) else []

    def whole(self, piece: Piece) -> Json:
        """Return the choice for a piece. Only the first piece echoes the prompt."""
        if not self._body.max_tokens:
            piece = attrs.evolve(piece, text="", token_ids=[], logprobs=[], finish_reason="length")
        echo, self._echo = self._echo, ""
        echo_tokens, self._echo_tokens = self._echo_tokens, []
        logprobs = None
        if self._body.logprobs is not None:
            generated = [
                entry._replace(offset=self._prompt_length + entry.offset) for entry in self._aligner.push(piece)
            ]
            logprobs = completion_logprobs(
                self._tokenizer, prompt_entries(self._tokenizer, echo_tokens, echo) + generated
            )
        return {"text": echo + piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}
