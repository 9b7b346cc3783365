"""Tracks one API request in flight, and builds its response, either whole or chunk by chunk."""

import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.openai.answer import Answer
from tokenplane_engine.frontends.openai.errors import as_run_error, cancelled_error
from tokenplane_engine.frontends.openai.schema import Body
from tokenplane_engine.outputs import Piece, RequestOutput
from tokenplane_engine.params import SamplingParams, output_count
from tokenplane_engine.runtime.request import RequestHandle
from tokenplane_engine.text.prompts import Prompt

Json = dict[str, Any]

# Roughly how much memory Python takes for each of these.
_TOKEN_BYTES = 50
_PIECE_BYTES = 350
_LOGPROB_BYTES = 90


class Choice(Protocol):
    """Formats one output as a route's `choices` item, without its index. Only one of the two methods is used."""

    def deltas(self, piece: Piece) -> list[Json]:
        """Return the streamed choices for one piece of the output."""

    def whole(self, piece: Piece) -> Json:
        """Return the choice for a piece that holds the whole output."""


class ResponseNames(NamedTuple):
    """Holds the fixed strings in a route's responses."""

    id_prefix: str
    response: str
    """The `object` field of a whole response."""
    chunk: str
    """The `object` field of a streamed chunk."""


class Job(Protocol):
    """Holds a request's body as its route has translated it for the engine."""

    names: ResponseNames
    prompts: list[Prompt]
    params: SamplingParams
    counts_output: bool
    """Whether the generated tokens count in `usage`."""

    def choice(self, prompt: int, handle: RequestHandle) -> Choice:
        """Return a formatter for one output of the prompt with this index. The prompt must have run."""

    def prompt_fields(self, handles: list[RequestHandle]) -> Json:
        """Return what a response, or a stream's first chunk, says of the prompts at its top level."""


class Call(Answer):
    """Represents a chat or a completion request in flight."""

    def __init__(self, body: Body, job: Job, handles: list[RequestHandle]) -> None:
        self.id = job.names.id_prefix + (body.request_id or secrets.token_hex(12))
        self.model = body.model
        self.streamed = body.stream
        self.choices = len(handles) * output_count(job.params)
        self._job = job
        self.handles = handles
        self._with_usage = bool(body.stream_options.include_usage)
        self._created = int(time.time())
        self._choices: dict[int, Choice] = {}
        self._pieces_read = 0
        self._has_begun = False

    def done(self) -> bool:
        """Return whether the engine has finished with every prompt."""
        return all(handle.done() for handle in self.handles)

    def cancel(self) -> None:
        """Cancel every prompt that is still running."""
        for handle in self.handles:
            handle.cancel()

    def held_bytes(self, pieces: int) -> int:
        """Estimate the memory that the call holds, given how many pieces the engine has made for it."""
        params = self._job.params
        prompt_tokens = sum(len(handle.prompt_token_ids) for handle in self.handles)
        unread = pieces - self._pieces_read if self.streamed else 0
        held = (prompt_tokens + pieces) * _TOKEN_BYTES + unread * _PIECE_BYTES
        for tokens, top in ((pieces, params.logprobs), (prompt_tokens, params.prompt_logprobs)):
            if top is not None:
                held += tokens * (top + 1) * _LOGPROB_BYTES
        return held

    def response(self) -> Json:
        """Wait for the whole response. Its `choices` is an iterator, which builds each choice as it is read."""
        response = self._envelope(self._job.names.response, self._whole_choices()) | {"usage": self.usage()}
        return response | self._job.prompt_fields(self.handles)

    def chunks(self) -> Iterator[Json]:
        """Yield the chunks that are ready, without waiting. Exhaust the iterator before calling this again.

        If the request has failed, `ApiError` is raised by the first call that has no earlier chunk to yield.
        """
        done = self.done()
        read_before = self._pieces_read
        for prompt, handle in enumerate(self.handles):
            for piece in handle.poll():
                self._pieces_read += 1
                yield from self._chunks_of(prompt, piece)
        if done and self._pieces_read == read_before:
            usage = self.usage()
            self.ended = True
            if self._with_usage:
                yield self._envelope(self._job.names.chunk, []) | {"usage": usage}

    def usage(self) -> Json:
        """Return the response's token counts. It waits and raises as `result` does."""
        prompt_tokens = 0
        completion_tokens = 0
        for result in self.results():
            prompt_tokens += len(result.prompt_token_ids)
            if self._job.counts_output:
                completion_tokens += sum(len(output.token_ids) for output in result.outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    def _whole_choices(self) -> Iterator[Json]:
        outputs = ((prompt, output) for prompt, result in enumerate(self.results()) for output in result.outputs)
        for prompt, output in outputs:
            piece = Piece(
                index=output.index,
                text=output.text,
                token_ids=output.token_ids,
                logprobs=output.logprobs,
                finish_reason=output.finish_reason,
                stop_reason=output.stop_reason,
            )
            choice = self._job.choice(prompt, self.handles[prompt])
            yield {"index": self._index(prompt, piece)} | choice.whole(piece)

    def _index(self, prompt: int, piece: Piece) -> int:
        """Return a choice's index. Each prompt has its own range, even if its search finds fewer beams."""
        return prompt * output_count(self._job.params) + piece.index

    def _chunks_of(self, prompt: int, piece: Piece) -> Iterator[Json]:
        if piece.finish_reason == "cancelled":
            return
        index = self._index(prompt, piece)
        if index not in self._choices:
            self._choices[index] = self._job.choice(prompt, self.handles[prompt])
        for delta in self._choices[index].deltas(piece):
            chunk = self._envelope(self._job.names.chunk, [{"index": index} | delta])
            if self._with_usage:
                chunk["usage"] = None
            if not self._has_begun:
                self._has_begun = True
                chunk |= self._job.prompt_fields(self.handles)
            yield chunk

    def results(self) -> list[RequestOutput]:
        """Wait for each prompt's output, or raise `ApiError`."""
        try:
            results = [handle.result() for handle in self.handles]
        except TokenplaneError as error:
            self.cancel()
            raise as_run_error(error) from error
        if any(output.finish_reason == "cancelled" for result in results for output in result.outputs):
            raise cancelled_error()
        return results

    def _envelope(self, kind: str, choices: Iterable[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self._created, "model": self.model, "choices": choices}
