"""Reports failures as OpenAI does: with an HTTP status, and a body of four fields."""

from typing import Any

from tokenplane import DeviceLostError, InvalidInputError, OutOfMemoryError, TokenplaneError, UnsupportedError

_LONGEST_MESSAGE = 1000
_LONGEST_PARAM = 200


class ApiError(TokenplaneError):
    """Describes a failed request. `param` names the field at fault, and `code` is OpenAI's code for the fault."""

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
        """The body of the error response."""
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: TokenplaneError) -> ApiError:
    """Return an engine's error as an `ApiError`, with the status that fits its kind."""
    if isinstance(error, ApiError):
        return error
    message = str(error)
    if isinstance(error, InvalidInputError):
        too_long = message.startswith("the prompt is too long")
        return ApiError(400, message, code="context_length_exceeded" if too_long else None)
    if isinstance(error, UnsupportedError):
        return ApiError(400, message, code="unsupported_value")
    return ApiError(503 if isinstance(error, DeviceLostError | OutOfMemoryError) else 500, message)
