"""Reports failures as Anthropic does."""

from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.openai.errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    """Return the body of an error response, which is also the last event of a stream that fails."""
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    return {"type": "error", "error": {"type": _TYPES.get(error.status, usual), "message": error.message}}
