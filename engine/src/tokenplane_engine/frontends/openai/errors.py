"""Reports failures as OpenAI does: with an HTTP status, and a body of four fields."""

import re
from typing import Any

from tokenplane import DeviceLostError, InvalidInputError, OutOfMemoryError, TokenplaneError, UnsupportedError
from tokenplane_engine.running.results import NotFiniteError

_SEE_LOG = "its log has the cause, under this request's id"
_LONGEST_MESSAGE = 1000
_LONGEST_PARAM = 200
_TOO_LONG = re.compile(r"(\w+ \d+: )?the prompt is too long")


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
    def field(self) -> str:
        """The top-level field that `param` lies in, such as `messages` for `messages[0].role`, or ""."""
        return re.split(r"[.\[]", self.param or "")[0]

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


class ServerFault(ApiError):
    """Describes a failure that is not the client's. `detail` may name the server's files, so only the log gets it."""

    def __init__(self, status: int, message: str, detail: str) -> None:
        super().__init__(status, message)
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


def as_api_error(error: TokenplaneError) -> ApiError:
    """Return the `ApiError` for an error that came as a request was checked and submitted."""
    if isinstance(error, ApiError):
        return error
    message = str(error)
    if isinstance(error, InvalidInputError):
        return ApiError(400, message, code="context_length_exceeded" if _TOO_LONG.match(message) else None)
    if isinstance(error, UnsupportedError):
        return ApiError(400, message, code="unsupported_value")
    return _server_fault(error)


def as_run_error(error: TokenplaneError) -> ApiError:
    """Return the `ApiError` for an error that ended a request in the engine.

    The request had passed its checks. So it is at fault only if its own constraints left the output no way to go on.
    """
    if isinstance(error, InvalidInputError) and "output cannot go on" in str(error):
        return as_api_error(error)
    return _server_fault(error)


def missing_error(param: str) -> ApiError:
    """Return the error for a request that lacks the field at `param`."""
    return ApiError(400, f"{param} is required", param, "missing_required_parameter")


def cancelled_error() -> ApiError:
    """Return the error for a request that the server cancelled, as it does when it shuts down."""
    return ApiError(503, "the request was cancelled before it finished: send it again", code="cancelled")


def stopped_error(failure: TokenplaneError) -> ServerFault:
    """Return the error for a request to an engine that `failure` has stopped."""
    return ServerFault(503, f"the server's engine has stopped: {_SEE_LOG}", _detail(failure))


def crash_error(crash: Exception) -> ServerFault:
    """Return the error for an exception that nothing expected. Its message is left out, since it may quote text."""
    fault = ServerFault(500, f"the server failed: {_SEE_LOG}", f"an unexpected {type(crash).__name__}")
    fault.__cause__ = crash
    return fault


def _server_fault(error: TokenplaneError) -> ServerFault:
    if isinstance(error, DeviceLostError):
        return stopped_error(error)
    if isinstance(error, OutOfMemoryError):
        return ServerFault(503, "the server has too little memory for this request now: try again", _detail(error))
    if isinstance(error, NotFiniteError):
        return ServerFault(500, str(error), str(error))
    return ServerFault(500, f"the server failed: {_SEE_LOG}", _detail(error))


def _detail(error: TokenplaneError) -> str:
    """Return an engine's message, without that of a wrapped exception of a kind that quotes values."""
    cause = error.__cause__
    if isinstance(cause, LookupError | ValueError | AssertionError) and not isinstance(cause, TokenplaneError):
        return str(error).removesuffix(f": {cause}")
    return str(error)
