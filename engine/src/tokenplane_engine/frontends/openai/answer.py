"""Defines what starting a request gives back, whatever its route. The server and batch jobs know nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.outputs import RequestOutput

Json = dict[str, Any]


class Answer(ABC):
    """Represents the answer to one request, which may still be on its way.

    Any thread may cancel it. One thread reads it, through `result`, `response` or `chunks`.
    The defaults suit an answer that is ready at once and is not streamed.
    """

    streamed = False
    ended = False
    """Whether `chunks` has yielded the last chunk."""
    choices = 0
    """How many outputs are generated."""

    @abstractmethod
    def response(self) -> Json:
        """Wait for the whole response, or raise `ApiError`. A long list in it may be an iterator."""

    @abstractmethod
    def usage(self) -> Json:
        """Return at least `prompt_tokens` and `completion_tokens`. It waits and raises as `response` does."""

    def result(self) -> Json:
        """Like `response`, with a list in place of each iterator."""
        return {name: list(item) if isinstance(item, Iterator) else item for name, item in self.response().items()}

    def done(self) -> bool:
        """Return whether the engine has finished with the request."""
        return True

    def cancel(self) -> None:  # noqa: B027
        """Cancel whatever is still running."""

    def held_bytes(self, pieces: int) -> int:
        """Estimate the memory that the answer holds, given how many pieces the engine has made for it."""
        return 0

    def results(self) -> list[RequestOutput]:
        """Wait for what was generated from each prompt, or raise `ApiError`."""
        return []

    def chunks(self) -> Iterator[Json]:
        """Yield a stream's chunks that are ready, without waiting. Exhaust the iterator before calling this again.

        If the request has failed, `ApiError` is raised by the first call that has no earlier chunk to yield.
        """
        return iter(())

    def error_chunks(self, error: ApiError) -> list[Json]:
        """Return the last chunks of a stream that fails after it has begun."""
        return [error.body]


class ReadyAnswer(Answer):
    """Holds a response that needed no request to the engine."""

    def __init__(self, response: Json) -> None:
        self._response = response

    def response(self) -> Json:
        return self._response

    def usage(self) -> Json:
        return {"prompt_tokens": 0, "completion_tokens": 0}


class TranslatedAnswer(Answer):
    """Gives another answer, `inner`, in the words of another API.

    A subclass writes `response`, and `chunks`, which sets `ended`, and `error_chunks`.
    """

    def __init__(self, inner: Answer) -> None:
        self.inner = inner
        self.streamed = inner.streamed
        self.choices = inner.choices

    def usage(self) -> Json:
        return self.inner.usage()

    def done(self) -> bool:
        return self.inner.done()

    def cancel(self) -> None:
        self.inner.cancel()

    def held_bytes(self, pieces: int) -> int:
        return self.inner.held_bytes(pieces)

    def results(self) -> list[RequestOutput]:
        return self.inner.results()
