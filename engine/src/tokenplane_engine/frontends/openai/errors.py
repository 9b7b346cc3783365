"""Failures as OpenAI reports them: a status, and a body with four fields."""

from typing import Any

from tokenplane import DeviceLostError, InvalidInputError, OutOfMemoryError, TokenplaneError, UnsupportedError

_LONGEST_MESSAGE = 1000
_LONGEST_PARAM = 200


class ApiError(TokenplaneError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        self.status = status
        self.message = message[:_LONGEST_MESSAGE]
        self.param = param and param[:_LONGEST_PARAM]
        self.code = code

    def __str__(self) -> str:
        return self.message

    @property
    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: TokenplaneError) -> ApiError:
    if isinstance(error, ApiError):
        return error
    message = str(error)
    if isinstance(error, InvalidInputError):
        too_long = message.startswith("the prompt is too long")
        return ApiError(400, message, code="context_length_exceeded" if too_long else None)
    if isinstance(error, UnsupportedError):
        return ApiError(400, message, code="unsupported_value")
    return ApiError(503 if isinstance(error, DeviceLostError | OutOfMemoryError) else 500, message)
