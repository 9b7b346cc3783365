"""Reads the file that `/image` names."""

import base64
import os
from pathlib import Path
from typing import Any

from tokenplane import InvalidInputError, checks

_MAX_BYTES = 256 << 20


def picture_part(name: str) -> dict[str, Any]:
    """Return a picture's file as a part of a message. The model's processor checks what it holds."""
    if not os.path.exists(name):  # A terminal quotes or escapes the path of a file that is dropped on it.
        name = os.path.expanduser(name.strip("'\"").replace("\\ ", " "))
    checks.require(os.path.isfile(name), f"{name:.200} is not a file")
    try:
        checks.require(os.path.getsize(name) <= _MAX_BYTES, f"{name} is larger than {_MAX_BYTES >> 20} MiB")
        data = base64.b64encode(Path(name).read_bytes()).decode()
    except OSError as error:
        raise InvalidInputError(f"cannot read {name}: {error.strerror}") from None
    # The bytes decide the format, and not this media type.
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
