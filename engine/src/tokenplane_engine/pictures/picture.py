"""A picture whose size is known, and whose pixels are decoded only when they are needed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.pictures.decoding import check_repeats, check_size, opened, refusing_bad_data, room_to_decode

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS_IN_REQUEST = 1 << 28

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
        check_repeats(data)
        with opened(data) as image:
            check_size(image)
            orientation = _file_orientation(image, data)
            return _upright(data, hashlib.sha256(data).digest(), image.size, orientation, low_detail=low_detail)

    @staticmethod
    def of_image(image: Any) -> Picture:
        """Copy a Pillow image, which its owner may then change or close."""
        from PIL import Image

        checks.require(isinstance(image, Image.Image), f"image_pil must be a PIL image, not a {type(image).__name__}")
        with refusing_bad_data():
            check_size(image)
            copy = _as_rgb(image)
            digest = hashlib.sha256(b"pixels" + copy.tobytes()).digest()
            return _upright(copy, digest, copy.size, _read_orientation(image), low_detail=False)

    def check_data(self) -> None:
        """Refuse a file that is cut short or damaged. The pixels are not kept, since they may take far more memory."""
        if isinstance(self._source, bytes):
            with opened(self._source) as image, room_to_decode(image):
                image.load()

    def decode(self) -> Image:
        """Return the upright picture in RGB. Of an animation, that is the first frame."""
        from PIL import Image

        image = self._source
        if isinstance(image, bytes):
            with opened(image) as file:
                image = _as_rgb(file)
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


def _file_orientation(image: Image, data: bytes) -> int:
    """Return a file's EXIF orientation. To look for one after a PNG's pixels, Pillow decodes them."""
    if image.format != "PNG":
        return _read_orientation(image)
    if b"eXIf" not in data and b"profile type exif" not in data:
        return 1
    with room_to_decode(image):
        return _read_orientation(image)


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
