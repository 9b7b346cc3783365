"""Opens a picture's file with Pillow, within limits. A file of a few bytes can ask for much memory, or much work."""

from __future__ import annotations

import io
import itertools
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26
"""Of one picture. It allows for a camera of 64 megapixels."""
MAX_SIDE = 1 << 15
MAX_JPEG_SCANS = 200
"""A progressive JPEG has about ten. Each takes a few bytes to write, and a pass over all the pixels to decode."""
MAX_PNG_PROFILES = 8
"""A PNG has one colour profile at most. Pillow inflates every one that it finds."""
MAX_READS = 1 << 18
"""Pillow goes through a file's chunks and padding in Python. The largest PNG, in chunks of 8 KiB, needs fewer."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
"""Pillow's other decoders are seldom needed and less tested, and one of them runs Ghostscript."""
_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
"""The marker, the header's length, and the number of components, which sets that length."""
_LARGE_PIXELS = 1 << 21
_large_pictures = threading.Semaphore(2)


class _LimitedFile(io.BytesIO):
    """Refuses to be read more than `MAX_READS` times."""

    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > MAX_READS:
            raise UnsupportedError("its file is in too many small pieces: save it again")
        return super().read(size)


@contextmanager
def opened(data: bytes) -> Iterator[Image]:
    """Read a file's header. Any fault in its data, then or within the block, is raised as bad input."""
    from PIL import Image

    with refusing_bad_data(), Image.open(_LimitedFile(data), formats=_FORMATS) as image:
        yield image


def room_to_decode(image: Image) -> AbstractContextManager[object]:
    """Wait while callers' threads decode two other large pictures. Each takes up to 16 bytes a pixel."""
    return _large_pictures if image.width * image.height > _LARGE_PIXELS else nullcontext()


@contextmanager
def refusing_bad_data() -> Iterator[None]:
    """Turn Pillow's errors into ours."""
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (TokenplaneError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidInputError("it is not a whole JPEG, PNG, WebP or GIF file: save it as one of those") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidInputError(f"it has more than the limit of {MAX_PIXELS:,} pixels: scale it down") from None
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise InvalidInputError(f"its data is cut short or damaged ({error!s:.100})") from None


def check_repeats(data: bytes) -> None:
    """Refuse a file that repeats a part which is costly to decode."""
    if data.startswith(b"\xff\xd8"):
        scans_past_limit = itertools.islice(_SCAN_HEADER.finditer(data), MAX_JPEG_SCANS, None)
        if any(scans_past_limit):
            raise UnsupportedError(f"it is a JPEG of over {MAX_JPEG_SCANS} scans: save it again")
    if data.startswith(b"\x89PNG") and data.count(b"iCCP") > MAX_PNG_PROFILES:
        raise UnsupportedError(f"it is a PNG with over {MAX_PNG_PROFILES} colour profiles: save it again")


def check_size(image: Image) -> None:
    """Refuse a picture that has no pixels, or too many."""
    width, height = image.size
    checks.require(width and height, "it has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InvalidInputError(
            f"it is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side: "
            "scale it down"
        )
