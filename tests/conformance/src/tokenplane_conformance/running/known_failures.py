"""The file in which a backend's author lists the tests that are known to fail."""

import json
import re
from pathlib import Path

from tokenplane import InvalidInputError

_SELECTOR = re.compile(r"[\w./\\]+(::\w+(\[\S+\])?)?")


def read_known_failures(path: Path) -> list[str]:
    """A line holds a test's id, or that of its function, file or folder, perhaps in quotes. `#` starts a comment."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"--known-failures {path} cannot be read: {error.strerror}") from error
    # Ids are ASCII, so bytes of another code page can only be in comments.
    text = data.decode(json.detect_encoding(data), errors="replace")
    selectors = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        selector = line.partition("#")[0].replace("\ufeff", "").replace("\x1a", "").strip().strip("'\"")
        if selector and not _SELECTOR.fullmatch(selector):
            raise InvalidInputError(
                f"{path}, line {number}: {selector!r:.80} is not a test's id: give one a line, and # before a comment"
            )
        selectors += [selector] if selector else []
    return selectors
