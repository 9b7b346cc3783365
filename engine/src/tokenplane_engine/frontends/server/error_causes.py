"""Says why a request failed, in words that are fit for the log.

A refusal's message quotes the request, and an unexpected exception's may. So the log gets neither: it gets the
error's code, the field at fault, and the place in the source.
"""

import traceback
from pathlib import PurePath

from tokenplane import TokenplaneError, checks
from tokenplane_engine.frontends.openai.errors import ApiError, ServerFault
from tokenplane_engine.frontends.routes import Route

_MAX_FRAMES = 20


def describe_cause(error: ApiError, route: Route | None) -> str:
    """Return the cause of `error`, with nothing that the client wrote."""
    if isinstance(error, ServerFault):
        return error.detail
    if error.status >= 500:
        return error.message
    cause = error.code or "invalid_request"
    if route and error.field in route.body.model_fields:  # The rest of `param` may be a key of the client's.
        cause += f" in {error.field}"
    if error.status == 400 and (place := _place_of_refusal(error)):
        cause += f", at {place}"
    return cause


def traceback_of(error: BaseException) -> str | None:
    """Return the frames of the unexpected exception behind `error`, or None if there is none."""
    if isinstance(error, ApiError) and error.status < 500:
        return None
    while isinstance(error, TokenplaneError):
        if error.__cause__ is None:
            return None
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)[-_MAX_FRAMES:]
    return " > ".join([*(f"{_place(frame)} {frame.name}" for frame in frames), type(error).__name__])


def _place_of_refusal(error: BaseException) -> str | None:
    while isinstance(error.__cause__, TokenplaneError):
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != checks.__file__]
    return _place(frames[-1]) if frames else None


def _place(frame: traceback.FrameSummary) -> str:
    return f"{'/'.join(PurePath(frame.filename).parts[-2:])}:{frame.lineno}"
