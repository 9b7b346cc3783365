"""Matches regular expressions in a child process, for `patterns.py`. It reads JSON, and prints the answer as JSON.

It imports only the standard library, so it starts in a few hundredths of a second.
"""

import contextlib
import json
import re
import resource
import signal
import sys
from typing import Any

_MAX_BYTES = 1 << 30


def answer(expressions: list[tuple[str, bool]], names: list[str], seconds: float) -> dict[str, Any]:
    """Return the names that each expression matches, each with its group `idx`. Stop at the first failure."""
    matches: list[dict[str, str | None]] = []
    signal.signal(signal.SIGPROF, _time_is_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Processor time, so a busy machine refuses no sound pattern.
    try:
        for expression, whole in expressions:
            compiled = re.compile(expression)
            match = compiled.fullmatch if whole else compiled.match
            results = {name: match(name) for name in names}
            matches.append({name: found.groupdict().get("idx") for name, found in results.items() if found})
    except (TimeoutError, MemoryError):
        return {"matches": matches, "failure": f"takes over {seconds:g} s or 1 GiB to match: simplify it"}
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        return {"matches": matches, "failure": f"is not a regular expression: {error}"}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return {"matches": matches, "failure": None}


def _time_is_up(*_: object) -> None:
    raise TimeoutError


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # There may be a lower limit already.
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    print(json.dumps(answer(**json.load(sys.stdin))))
