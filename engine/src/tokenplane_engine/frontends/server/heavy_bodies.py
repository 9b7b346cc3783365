"""Tells which small bodies take as much work to take in as a large one does."""

import json
import re
from typing import Any

from tokenplane_engine.frontends.server.thread_pools import LARGE_BODY_BYTES

_PICTURE_PART = re.compile(r'"type": "(image_url|input_image|image)"')
"""Starts a picture in each of the three APIs. It cannot match inside a string, where quotes are escaped."""


def is_heavy(body: Any) -> bool:
    """Return whether a parsed body, which need not be valid, expands far beyond its own size.

    A few kilobytes can hold a picture of many megapixels, or a query that is repeated for thousands of documents.
    """
    return _repeated_characters(body) > LARGE_BODY_BYTES or bool(_PICTURE_PART.search(json.dumps(body)))


def _repeated_characters(body: Any) -> int:
    match body:
        case {"query": str(query), "documents": list(documents)}:
            return len(query) * len(documents)
    return 0
