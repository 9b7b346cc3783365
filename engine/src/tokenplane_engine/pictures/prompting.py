"""What a chat needs to know of a model, to put pictures into its prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.pictures.parts import read_part
from tokenplane_engine.pictures.picture import MAX_PIXELS_IN_REQUEST, Picture, naming_picture
from tokenplane_engine.pictures.processor import Layout, PictureProcessor


class PlacedPicture(NamedTuple):
    """A picture of a prompt."""

    picture: Picture
    layout: Layout


@attrs.frozen
class NoPictures:
    """Stands for `PictureInput` in a model that takes none."""

    reason: str = "it has no vision tower"

    def read(self, parts: Sequence[Mapping[str, Any]]) -> list[PlacedPicture]:
        if parts:
            raise self.refusal()
        return []

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(f"pictures are not supported for this model: {self.reason}")


@attrs.frozen(kw_only=True)
class PictureInput:
    """How one model takes pictures."""

    processor: PictureProcessor
    image_token: str
    image_token_id: int
    max_pictures: int

    def read(self, parts: Sequence[Mapping[str, Any]]) -> list[PlacedPicture]:
        """Check a request's pictures against the limits, and lay them out."""
        if len(parts) > self.max_pictures:
            raise InvalidInputError(
                f"the request has {len(parts)} pictures, and the limit is {self.max_pictures}: send fewer, or raise "
                "limit_mm_per_prompt"
            )
        placed = []
        pixels = 0
        for index, part in enumerate(parts):
            with naming_picture(index):
                picture = read_part(part)
                placed.append(PlacedPicture(picture, self.processor.layout(picture, self.image_token)))
            pixels += picture.height * picture.width
            if pixels > MAX_PIXELS_IN_REQUEST:
                raise InvalidInputError(
                    f"the request's pictures have more than the limit of {MAX_PIXELS_IN_REQUEST:,} pixels in all: "
                    "scale them down"
                )
        return placed
