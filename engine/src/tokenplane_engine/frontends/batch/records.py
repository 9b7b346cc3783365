"""Writes and reads the lines of an output file. Each begins with an id that names its job and its input line."""

import json
from typing import Any

import attrs

from tokenplane_engine.frontends.batch.entries import Entry, Problem
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.routes import error_body


@attrs.frozen(kw_only=True)
class Record:
    """Holds one line of the output file."""

    data: bytes
    """One line of JSON, in ASCII, with its line end."""
    error: str | None
    """The error's message, if it has one."""


def record_start(job: str, line: int) -> bytes:
    """Return the bytes that the record of an input line must start with."""
    return json.dumps({"id": _id(job, line)}).removesuffix("}").encode()


def make_record(job: str, entry: Entry, outcome: dict[str, Any] | ApiError | Problem) -> Record:
    """Return the record for a response's body, for the API's refusal, or for a line that is no request."""
    response = None
    problem = None
    if isinstance(outcome, Problem):
        problem = outcome
    else:
        if isinstance(outcome, ApiError):
            status = outcome.status
            body = error_body(entry.url, outcome)
            code = outcome.code or outcome.body["error"]["type"]
            problem = Problem(code=code, message=outcome.message, param=outcome.param)
        else:
            status = 200
            body = outcome
        response = {"status_code": status, "request_id": f"req_{job}_{entry.line}", "body": body}
    message = None
    error = None
    if problem:
        message = f"line {entry.line}: {problem.message}"
        error = {"code": problem.code, "message": message, "param": problem.param, "line": entry.line}
    fields = {"id": _id(job, entry.line), "custom_id": entry.custom_id, "response": response, "error": error}
    return Record(data=json.dumps(fields).encode() + b"\n", error=message)


def read_record(data: bytes) -> Record | None:
    """Parse a line of the output file. Return None if it is not a whole record."""
    try:
        error = json.loads(data)["error"]
        return Record(data=data, error=error and error["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _id(job: str, line: int) -> str:
    return f"batch_req_{job}_{line}"
