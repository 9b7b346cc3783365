"""Translates a request to `/v1/completions` into prompts and sampling settings, and formats its outputs."""

from typing import Any

import attrs

from tokenplane_engine.decoding.output_text import output_detokenizer
from tokenplane_engine.frontends.openai.call import Json, ResponseNames
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.extra_fields import output_fields
from tokenplane_engine.frontends.openai.logprobs import (
    LogprobAligner,
    ScoredToken,
    completion_logprobs,
    prompt_entries,
    prompt_logprobs,
)
from tokenplane_engine.frontends.openai.schema import MAX_CHOICES, CompletionBody
from tokenplane_engine.frontends.openai.structured import output_structure
from tokenplane_engine.outputs import Piece
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.runtime.request import RequestHandle
from tokenplane_engine.text.prompts import as_prompt
from tokenplane_engine.text.tokenizer import Tokenizer

MAX_ECHOED_LOGPROBS = 1 << 20
MAX_CONSTRAINT_SIZE = 1 << 18
"""The limit on the prompts times the size of their constraint, which is prepared again for each."""


class CompletionJob:
    """Checks a completion request, and holds its prompts and their sampling settings."""

    names = ResponseNames("cmpl-", "text_completion", "text_completion")

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer, max_model_len: int) -> None:
        given: Any = body.prompt
        is_several = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = given if is_several else [given]
        if body.best_of > body.n:
            raise ApiError(400, "best_of above n is not supported", "best_of", "unsupported_value")
        if body.min_tokens > body.max_tokens:
            raise ApiError(400, f"min_tokens {body.min_tokens} is above max_tokens {body.max_tokens}", "min_tokens")
        echoed_count = body.logprobs if body.echo else None
        scored_counts = [count for count in (echoed_count, body.scored_count()) if count is not None]
        schema, grammar = output_structure(body)
        self.params = body.sampling(
            max_tokens=max(body.max_tokens, 1),
            logprobs=body.logprobs,
            prompt_logprobs=max(scored_counts, default=None),
            json_schema=schema,
            grammar=grammar,
        )
        width = max([body.n, *beam_widths(self.params)])
        if len(prompts) * width > MAX_CHOICES:
            raise ApiError(400, f"{len(prompts):,} prompts times n {width} is over {MAX_CHOICES} choices", "prompt")
        constraint_size = len(grammar or "") + len(body.allowed_token_ids or ()) + sum(map(len, body.bad_words))
        if len(prompts) * constraint_size > MAX_CONSTRAINT_SIZE:
            message = f"the grammar, allowed_token_ids and bad_words are too large for {len(prompts)} prompts"
            raise ApiError(400, f"{message}: send fewer at a time", "prompt", "invalid_value")
        if echoed_count is not None:
            tokens = sum(min(len(prompt), max_model_len) for prompt in prompts)  # For a text, an upper bound.
            if tokens * width * (echoed_count + 1) > MAX_ECHOED_LOGPROBS:
                message = f"echo could return over {MAX_ECHOED_LOGPROBS:,} log-probabilities: send fewer prompts"
                raise ApiError(400, f"{message}, or lower n or logprobs", "logprobs")
        self.prompts = [
            attrs.evolve(as_prompt(prompt), add_special_tokens=body.add_special_tokens) for prompt in prompts
        ]
        self.counts_output = body.max_tokens > 0
        """With `max_tokens` 0 the prompt is only scored, and the one token that the engine makes is thrown away."""
        self._body = body
        self._tokenizer = tokenizer

    def choice(self, prompt: int, handle: RequestHandle) -> "TextChoice":
        """Return a formatter for one output of the prompt with this index."""
        return TextChoice(self._body, self.params, self._tokenizer, self.prompts[prompt].text, handle)

    def prompt_fields(self, handles: list[RequestHandle]) -> Json:
        """Return nothing, because each choice describes its own prompt."""
        return {}


class TextChoice:
    """Formats one continuation, with the echoed prompt and log-probabilities if they were asked for."""

    def __init__(
        self,
        body: CompletionBody,
        params: SamplingParams,
        tokenizer: Tokenizer,
        prompt: str | None,
        handle: RequestHandle,
    ) -> None:
        if not body.echo and body.logprobs is None:
            prompt = ""
        elif prompt is None or body.truncate_prompt_tokens:
            kept = tokenizer.decode(handle.prompt_token_ids)
            if prompt is None or prompt not in kept:
                prompt = kept
        self._body = body
        self._tokenizer = tokenizer
        self._prompt_length = len(prompt)
        # A program that scores a prompt finds it by counting back from the end, so an echo lists every token.
        detokenizer = output_detokenizer(tokenizer, params, handle.prompt_token_ids)
        self._aligner = LogprobAligner(tokenizer, detokenizer, keeps_all=body.echo)
        self._echo = prompt if body.echo else ""
        self._echo_tokens: list[ScoredToken] = []
        if body.echo:
            self._echo_tokens += zip(handle.prompt_token_ids, handle.prompt_logprobs or (), strict=False)
        self._prompt_fields: Json = {"prompt_token_ids": handle.prompt_token_ids} if body.return_token_ids else {}
        if body.prompt_logprobs is not None:
            scored = params.prompt_logprobs or 0
            self._prompt_fields["prompt_logprobs"] = prompt_logprobs(tokenizer, handle, body.prompt_logprobs, scored)

    def deltas(self, piece: Piece) -> list[Json]:
        """Return the streamed choice for one piece, unless it would be empty."""
        delta = self.whole(piece)
        return [delta] if any(delta.values()) else []

    def whole(self, piece: Piece) -> Json:
        """Return the choice for a piece. Only the first piece echoes and describes the prompt."""
        if not self._body.max_tokens:
            piece = attrs.evolve(piece, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None)
        echo, self._echo = self._echo, ""
        echo_tokens, self._echo_tokens = self._echo_tokens, []
        prompt_fields, self._prompt_fields = self._prompt_fields, {}
        logprobs = None
        if self._body.logprobs is not None:
            generated = [
                entry._replace(offset=self._prompt_length + entry.offset) for entry in self._aligner.push(piece)
            ]
            entries = prompt_entries(self._tokenizer, echo_tokens, echo) + generated
            as_ids = self._body.return_tokens_as_token_ids
            logprobs = completion_logprobs(self._tokenizer, entries, self._body.logprobs, as_ids=as_ids)
        choice = {"text": echo + piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        return choice | output_fields(self._body, piece) | prompt_fields
