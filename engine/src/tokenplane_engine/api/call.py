"""One API request in flight, and its response: whole, or chunk by chunk."""

import secrets
import time
from collections import deque
from typing import Any, NamedTuple, Protocol

from tokenplane import TokenplaneError
from tokenplane_engine.api.errors import ApiError, as_api_error
from tokenplane_engine.api.schema import Body
from tokenplane_engine.outputs import Piece, RequestOutput
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.prompts import Prompt
from tokenplane_engine.request import RequestHandle

Json = dict[str, Any]

_PIECES_AT_ONCE = 32
"""A reader that has fallen far behind must not keep its caller's event loop while it catches up."""


class Choice(Protocol):
    """Writes one output in a route's shape, all but its index. Only one of the two methods is used."""

    def deltas(self, piece: Piece) -> list[Json]: ...

    def whole(self, piece: Piece) -> Json: ...


class Names(NamedTuple):
    id_prefix: str
    response: str
    chunk: str


class Job(Protocol):
    """What a route made of a body."""

    names: Names
    prompts: list[Prompt]
    params: SamplingParams
    counts_output: bool

    def choice(self, prompt: int, handle: RequestHandle) -> Choice:
        """Called once the prompt has run."""


class Call:
    """Any thread may cancel it, and one reads it: through `result`, or through `chunks`."""

    def __init__(self, body: Body, job: Job, handles: list[RequestHandle]) -> None:
        self.id = job.names.id_prefix + secrets.token_hex(12)
        self.model = body.model
        self.streamed = body.stream
        self.choices = len(handles) * body.n
        self.ended = False
        """Whether `chunks` has given the last."""
        self._job = job
        self._handles = handles
        self._with_usage = bool(body.stream_options.include_usage)
        self._created = int(time.time())
        self._choices: dict[int, Choice] = {}
        self.backlog: deque[tuple[int, Piece]] = deque()
        """The pieces that `chunks` has left for its next call, each with its prompt's index."""

    def done(self) -> bool:
        return all(handle.done() for handle in self._handles)

    def cancel(self) -> None:
        for handle in self._handles:
            handle.cancel()

    def result(self) -> Json:
        """Wait for the whole response, or raise `ApiError`."""
        choices: list[Json] = []
        for prompt, result in enumerate(self._results()):
            for output in result.outputs:
                piece = Piece(
                    index=output.index,
                    text=output.text,
                    token_ids=output.token_ids,
                    logprobs=output.logprobs,
                    finish_reason=output.finish_reason,
                )
                choices.append({"index": len(choices)} | self._job.choice(prompt, self._handles[prompt]).whole(piece))
        return self._envelope(self._job.names.response, choices) | {"usage": self.usage()}

    def chunks(self) -> list[Json]:
        """The chunks that are ready. It never waits, and raises `ApiError` once those before a failure are read."""
        done, choices = self.done(), []
        self.backlog += ((prompt, piece) for prompt, handle in enumerate(self._handles) for piece in handle.poll())
        for _ in range(min(len(self.backlog), _PIECES_AT_ONCE)):
            prompt, piece = self.backlog.popleft()
            index = prompt * self._job.params.n + piece.index
            if index not in self._choices:
                self._choices[index] = self._job.choice(prompt, self._handles[prompt])
            if piece.finish_reason != "cancelled":
                choices += [{"index": index} | delta for delta in self._choices[index].deltas(piece)]
        chunks = [self._envelope(self._job.names.chunk, [choice]) for choice in choices]
        if self._with_usage:
            chunks = [chunk | {"usage": None} for chunk in chunks]
        if done and not (chunks or self.backlog):
            usage = self.usage()
            self.ended = True
            return [self._envelope(self._job.names.chunk, []) | {"usage": usage}] if self._with_usage else []
        return chunks

    def usage(self) -> dict[str, int]:
        """Waits and raises as `result` does."""
        results = self._results()
        read = sum(len(result.prompt_token_ids) for result in results)
        outputs = [output for result in results for output in result.outputs] if self._job.counts_output else []
        written = sum(len(output.token_ids) for output in outputs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _results(self) -> list[RequestOutput]:
        try:
            results = [handle.result() for handle in self._handles]
        except TokenplaneError as error:
            self.cancel()
            raise as_api_error(error) from error
        if any(output.finish_reason == "cancelled" for result in results for output in result.outputs):
            raise ApiError(503, "the request was cancelled before it finished: send it again", code="cancelled")
        return results

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self._created, "model": self.model, "choices": choices}
