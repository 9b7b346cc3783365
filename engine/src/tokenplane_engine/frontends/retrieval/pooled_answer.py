"""Holds what embedding and reranking share: the limits of a request, and its course through the engine."""

from typing import Annotated

from pydantic import Field

from tokenplane import Array, TokenplaneError
from tokenplane_engine.frontends.openai.answer import Answer, Json
from tokenplane_engine.frontends.openai.errors import ApiError, as_run_error, cancelled_error
from tokenplane_engine.runtime.pooling.request import PoolingHandle

MAX_INPUTS = 2048
MAX_TOTAL_LENGTH = 1 << 21
"""The limit on the characters or token ids of all of a request's inputs together."""
_TOKEN_BYTES = 50  # Roughly what Python takes for an id and its type.

Truncation = Annotated[int, Field(ge=-1, lt=2**31)]


def check_total_length(length: int, what: str, param: str) -> None:
    """Refuse a request that holds too much, before any of it is tokenised."""
    if length > MAX_TOTAL_LENGTH:
        message = f"{what} come to {length:,}, which is over the limit of {MAX_TOTAL_LENGTH:,}: send fewer at a time"
        raise ApiError(400, message, param, "max_tokens_per_request")


class PooledAnswer(Answer):
    """Represents a request to a model that gives one row of numbers for each input."""

    def __init__(self, handle: PoolingHandle) -> None:
        self._handle = handle
        self._is_cancelled = False
        self._result_bytes = 0
        self.tokens = handle.token_count

    def rows(self) -> Array:
        """Wait for the result, or raise `ApiError`."""
        try:
            rows = self._handle.result()
        except TokenplaneError as error:
            if self._is_cancelled:
                raise cancelled_error() from error
            raise as_run_error(error) from error
        self._result_bytes = rows.nbytes
        return rows

    def usage(self) -> Json:
        self.rows()
        return {"prompt_tokens": self.tokens, "completion_tokens": 0}

    def done(self) -> bool:
        return self._handle.done()

    def cancel(self) -> None:
        if not self.done():
            self._is_cancelled = True
            self._handle.cancel()

    def held_bytes(self, pieces: int) -> int:
        return self.tokens * _TOKEN_BYTES + self._result_bytes
