"""Matches an adapter's regular expressions as PEFT does, with Python's `re`, but within a time limit.

A match can take exponential time, and `re` holds the GIL throughout. So it runs in a child process.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenplane import InvalidInputError, TokenplaneError

MAX_SECONDS = 2.0
"""The processor time that all the patterns of one adapter may take."""
_PROGRAM = Path(__file__).with_name("matching_process.py")

# The expression that PEFT makes of each key's pattern, and whether that must match the whole of a name.
_EXPRESSIONS = {
    "target_modules": ("{}", True),
    "exclude_modules": ("{}", True),
    "layers_pattern": (r"(?:^|.*?\.){}\.(?P<idx>\d+)\.", False),
    "rank_pattern": (r"(.*\.)?({})$", False),
    "alpha_pattern": (r"(.*\.)?({})$", False),
}
PATTERN_KEYS = tuple(_EXPRESSIONS)


class Pattern(NamedTuple):
    """Holds one regular expression from an adapter's configuration."""

    key: str
    """The key of `adapter_config.json` that holds it."""
    text: str


Matches = dict[Pattern, dict[str, str | None]]
"""For each pattern, the names that it matches. A `layers_pattern` gives each name's layer too."""


def match_patterns(patterns: Sequence[Pattern], names: Sequence[str]) -> Matches:
    """Return the `names` that each pattern matches. Refuse a pattern that is invalid or too slow."""
    if not patterns:
        return {}
    answer = _run_matching_process(tuple(patterns), tuple(names))
    if answer["failure"]:
        failed = patterns[len(answer["matches"])]
        raise InvalidInputError(f"{failed.key} {failed.text!r:.60} {answer['failure']}")
    return dict(zip(patterns, answer["matches"], strict=True))


@functools.lru_cache(16)  # Many adapters share their patterns, and one that is too slow is paid for once.
def _run_matching_process(patterns: tuple[Pattern, ...], names: tuple[str, ...]) -> Any:
    expressions = []
    for pattern in patterns:
        template, whole = _EXPRESSIONS[pattern.key]
        expressions.append((template.format(pattern.text), whole))
    question = json.dumps({"expressions": expressions, "names": names, "seconds": MAX_SECONDS})
    command = [sys.executable, "-I", "-S", str(_PROGRAM)]
    try:
        return json.loads(subprocess.run(command, input=question.encode(), capture_output=True).stdout)
    except (OSError, ValueError) as error:
        raise TokenplaneError(f"the process that matches its patterns failed ({error}): try again") from error
