"""A picture whose size is known, and whose pixels are decoded only when they are needed."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26
"""Of one picture. It allows for a camera of 64 megapixels."""
MAX_SIDE = 1 << 15
MAX_PIXELS_IN_REQUEST = 1 << 28
MAX_JPEG_SCANS = 200
"""A progressive JPEG has about ten. Each takes a few bytes to write, and a pass over all the pixels to decode."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
"""Pillow's other decoders are seldom needed and less tested, and one of them runs Ghostscript."""
_START_OF_SCAN = b"\xff\xda"
_ORIENTATION_TAG = 0x0112
_CORRECTIONS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE",
    8: "ROTATE_90",
}  # fmt: skip
"""For each EXIF orientation, Pillow's name for what makes the picture upright."""
_SIDEWAYS = (5, 6, 7, 8)


@attrs.frozen(kw_only=True)
class Picture:
    """One picture of a request. Two are equal if they have the same `identity`."""

    digest: bytes = attrs.field(repr=False)
    height: int
    width: int
    """Both are those of the upright picture."""
    low_detail: bool = False
    """Whether the request asks for it to be seen small."""
    _source: bytes | Image = attrs.field(eq=False, repr=False)
    """A file's bytes, or an RGB image that nobody else holds."""
    _orientation: int = 1

    @property
    def identity(self) -> tuple[object, ...]:
        """All that tells it from other pictures, without its data."""
        return self.digest, self.height, self.width, self.low_detail, self._orientation

    @staticmethod
    def of_file(data: bytes, *, low_detail: bool = False) -> Picture:
        """Check a file's header."""
        with _refusing_bad_data(), _open(data) as image:
            _check_size(image)
            if image.info.get("progressive") and data.count(_START_OF_SCAN) > MAX_JPEG_SCANS:
                raise UnsupportedError(f"it is a progressive JPEG of over {MAX_JPEG_SCANS} scans: save it again")
            # To look for EXIF data after a PNG's pixels, Pillow decodes them.
            may_have_exif = image.format != "PNG" or b"eXIf" in data or b"profile type exif" in data
            orientation = _read_orientation(image) if may_have_exif else 1
            return _upright(data, hashlib.sha256(data).digest(), image.size, orientation, low_detail=low_detail)

    @staticmethod
    def of_image(image: Any) -> Picture:
        """Copy a Pillow image, which its owner may then change or close."""
        from PIL import Image

        checks.require(isinstance(image, Image.Image), f"image_pil must be a PIL image, not a {type(image).__name__}")
        with _refusing_bad_data():
            _check_size(image)
            copy = _as_rgb(image)
            digest = hashlib.sha256(b"pixels" + copy.tobytes()).digest()
            return _upright(copy, digest, copy.size, _read_orientation(image), low_detail=False)

    def check_data(self) -> None:
        """Refuse a file that is cut short or damaged. The pixels are not kept, since they may take far more memory."""
        if isinstance(self._source, bytes):
            with _refusing_bad_data(), _open(self._source) as image:
                image.load()

    def decode(self) -> Image:
        """Return the upright picture in RGB. Of an animation, that is the first frame."""
        from PIL import Image

        image = self._source
        if isinstance(image, bytes):
            with _refusing_bad_data(), _open(image) as opened:
                image = _as_rgb(opened)
        if self._orientation in _CORRECTIONS:
            return image.transpose(Image.Transpose[_CORRECTIONS[self._orientation]])
        return image


@contextmanager
def naming_picture(index: int) -> Iterator[None]:
    """Say in any error which of a request's pictures it is about, counting from 1."""
    try:
        yield
    except (InvalidInputError, UnsupportedError) as error:
        raise type(error)(f"picture {index + 1}: {error}") from None


def _upright(
    source: bytes | Image, digest: bytes, size: tuple[int, int], orientation: int, *, low_detail: bool
) -> Picture:
    width, height = size[::-1] if orientation in _SIDEWAYS else size
    return Picture(
        digest=digest, height=height, width=width, low_detail=low_detail, source=source, orientation=orientation
    )


def _open(data: bytes) -> Image:
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=_FORMATS)


@contextmanager
def _refusing_bad_data() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except TokenplaneError:
        raise
    except UnidentifiedImageError:
        raise InvalidInputError("it is not a whole JPEG, PNG, WebP or GIF file: save it as one of those") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidInputError(f"it has more than the limit of {MAX_PIXELS:,} pixels: scale it down") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise InvalidInputError(f"its data is cut short or damaged ({error!s:.100})") from None


def _check_size(image: Image) -> None:
    width, height = image.size
    checks.require(width and height, "it has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InvalidInputError(
            f"it is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side: "
            "scale it down"
        )


def _read_orientation(image: Image) -> int:
    """Return the EXIF orientation. Like a browser, take a picture whose EXIF data is damaged to be upright."""
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:
        return 1


def _as_rgb(image: Image) -> Image:
    """Return a copy in RGB. As in transformers' processors, what is transparent becomes white."""
    from PIL import Image

    if image.mode.startswith("I"):  # Grey of 16 bits, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
