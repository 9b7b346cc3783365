"""Reads the parts of a message that hold pictures. Nothing is fetched, and no file is opened."""

import base64
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.pictures.picture import Picture

PICTURE_TYPES = ("image_url", "image_pil")
_DETAILS = (None, "auto", "low", "high", "original")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_part(part: Mapping[str, Any]) -> Picture:
    """Return the picture of a part whose type is one of `PICTURE_TYPES`."""
    if part["type"] == "image_pil":
        return Picture.of_image(part.get("image_pil"))
    given = part.get("image_url")
    fields = given if isinstance(given, Mapping) else {"url": given}
    url, detail = fields.get("url"), fields.get("detail")
    if not isinstance(url, str):
        raise InvalidInputError('image_url must be {"url": "data:image/png;base64,..."}')
    checks.require(detail in _DETAILS, "detail must be auto, low, high or original")
    return Picture.of_file(_read_data_url(url), low_detail=detail == "low")


def _read_data_url(url: str) -> bytes:
    """Return the bytes that a URL holds. Its media type is often wrong, so the bytes alone say what they are."""
    header, _, payload = url.strip().partition(",")
    if header[:5].lower() != "data:":
        raise UnsupportedError(
            "only a data: URL is supported, since nothing is fetched or opened: send the file as "
            "data:image/png;base64,..."
        )
    checks.require(header.lower().endswith(";base64"), "its data: URL must start like data:image/png;base64,")
    try:
        letters = unquote_to_bytes(payload).translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise InvalidInputError("its data: URL is not valid base64") from None
