"""The base of the families' preprocessing. Its settings, and their defaults, are those of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from tokenplane import Array, UnsupportedError, checks
from tokenplane_engine.files import Folder, check_type, read_json
from tokenplane_engine.pictures.picture import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNELS = 3
_Positive = Annotated[float, msgspec.Meta(gt=0)]
# Not `tuple[float, float, float]`: in a union with a bounded float, that makes msgspec 0.23 crash the interpreter.
_EACH_CHANNEL = msgspec.Meta(min_length=CHANNELS, max_length=CHANNELS)
Means = float | Annotated[tuple[float, ...], _EACH_CHANNEL]
Deviations = _Positive | Annotated[tuple[_Positive, ...], _EACH_CHANNEL]


class Layout(NamedTuple):
    """How a picture appears in a prompt."""

    text: str
    """What takes the place of the one image token that the chat template writes."""
    tokens: int
    """How many image tokens that text has."""
    grid: tuple[int, int] | None = None
    """The rows and columns of those tokens, for a model whose positions have three axes."""


class PictureProcessor(msgspec.Struct, frozen=True):
    """Holds a model's settings for pictures, and applies them. A family adds its own, and overrides the defaults."""

    image_processor_type: str | None = None
    do_resize: bool = True
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Means = 0.5
    image_std: Deviations = 0.5

    class_names: ClassVar[tuple[str, ...]]
    """The classes of transformers that it reproduces."""

    @classmethod
    def within_limits(cls, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Lower a model's saved settings to our defaults, where they allow too large a picture."""
        return saved

    def check(self) -> None:
        """Refuse settings that are not finite, or that are meant for another kind of processor."""
        for setting in ("rescale_factor", "image_mean", "image_std"):
            checks.require(np.isfinite(getattr(self, setting)).all(), f"{setting} must be finite")
        name = self.image_processor_type
        if name and name.removesuffix("Fast").removesuffix("Pil") not in self.class_names:
            raise UnsupportedError(
                f"image_processor_type {name!r:.60} is not supported for this model: use {self.class_names[0]}"
            )

    def layout(self, picture: Picture, image_token: str) -> Layout:
        """Work out a picture's tokens, from its size alone."""
        raise NotImplementedError

    def tiles(self, picture: Picture) -> list[Array]:
        """Decode, resize and cut a picture. The tower sees each tile by itself, as uint8 [height, width, 3]."""
        raise NotImplementedError

    def resized(self, image: Image, height: int, width: int) -> Image:
        return image.resize((width, height), self.resample)

    def patches(self, tile: Array, size: int, merge: int) -> Array:
        """Normalise a tile, and return its patches in `merging_order`, as float32 [patches, 3, size, size]."""
        rows, columns = tile.shape[0] // size, tile.shape[1] // size
        grid = tile[: rows * size, : columns * size].reshape(rows, size, columns, size, CHANNELS)
        levels = merging_order(grid.transpose(0, 2, 4, 1, 3), merge)
        normalised = np.empty(levels.shape, np.float32)
        for channel, table in enumerate(self._level_values().T):
            normalised[:, channel] = table[levels[:, channel]]
        return normalised

    def _level_values(self) -> Array:
        """Return what each of the 256 levels becomes in each channel."""
        values: Array = np.repeat(np.arange(256.0), CHANNELS).reshape(256, CHANNELS)
        if self.do_rescale:
            values = values * self.rescale_factor
        values = values.astype(np.float32)
        if self.do_normalize:
            values = (values - np.array(self.image_mean, np.float32)) / np.array(self.image_std, np.float32)
        return values


def merging_order(grid: Array, merge: int) -> Array:
    """List the entries of [rows, columns, ...] so that each square of `merge` x `merge`, a token's, lies together."""
    rows, columns, *entry = grid.shape
    squares = grid.reshape(rows // merge, merge, columns // merge, merge, *entry)
    return squares.swapaxes(1, 2).reshape(rows * columns, *entry)


def read_processor_settings(folder: Folder) -> dict[str, Any]:
    """Return a model's settings for pictures. transformers 5 saves them inside `processor_config.json`."""
    outer = read_json(folder / "processor_config.json", optional=True)
    inner = outer.get("image_processor")
    if inner is None:
        if not (folder / "preprocessor_config.json").exists():
            raise UnsupportedError("it has no preprocessor_config.json")
        inner = read_json(folder / "preprocessor_config.json")
    settings = outer | check_type("image_processor", inner, dict)
    return {key: value for key, value in settings.items() if value is not None}
