"""Checks a prompt's pictures against its tokens, and works out where their features go."""

from collections.abc import Sequence

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.adapters.adapter import Adapter
from tokenplane_engine.pictures.feature_cache import FeatureCache
from tokenplane_engine.pictures.picture import Picture, naming_picture
from tokenplane_engine.pictures.processor import Layout
from tokenplane_engine.pictures.prompting import NoPictures, PictureInput
from tokenplane_engine.scheduling.embedded import Embedded
from tokenplane_engine.text.prompts import Prompt, pictures_of


@attrs.frozen
class PictureIntake:
    """Takes in the pictures of one model's prompts. Any thread may use it."""

    model: PictureInput | NoPictures
    cache: FeatureCache = attrs.Factory(lambda: FeatureCache(0))

    def place(self, prompt: Prompt, tokens: Sequence[int], adapter: Adapter | None) -> Embedded:
        """Return the places and the positions of a prompt's pictures. It has no rows until the tower has run."""
        model = self.model
        if isinstance(model, NoPictures):
            raise model.refusal()
        if adapter and adapter.changes_tower:
            raise UnsupportedError(
                "pictures are not supported with an adapter that changes the vision tower: merge it into the model"
            )
        checks.require(prompt.embeddings is None, "a prompt cannot have both pictures and embeddings")
        # The prompt may have been made by another model, with other settings.
        layouts = [model.processor.layout(picture, model.image_token) for picture, _ in pictures_of(prompt)]
        indices = np.flatnonzero(np.asarray(tokens) == model.image_token_id)
        needed = sum(layout.tokens for layout in layouts)
        if len(indices) != needed:
            raise InvalidInputError(
                f"the prompt has {len(indices):,} image tokens, and its pictures need {needed:,}: a picture's tokens "
                "cannot be truncated or edited"
            )
        positions = _position_axes(len(tokens), indices, layouts)
        shift = 0 if positions is None else int(positions.max()) + 1 - len(tokens)
        return Embedded(length=len(tokens), indices=indices, positions=positions, shift=shift)

    def checked(self, prompt: Prompt) -> list[Picture]:
        """Return a prompt's pictures, once each that the tower has not seen has been found to decode."""
        pictures = [picture for picture, _ in pictures_of(prompt)]
        for index, picture in enumerate(pictures):
            if self.cache.get(prompt.cache_salt, picture) is None:
                with naming_picture(index):
                    picture.check_data()
        return pictures


def _position_axes(length: int, indices: Array, layouts: Sequence[Layout]) -> Array | None:
    """Return each token's time, height and width, or None for a model whose positions have one axis.

    A picture's tokens count their rows and columns from where it starts. The text goes on after the larger count.
    """
    positions = np.tile(np.arange(length), (3, 1))
    placed = 0
    for layout in layouts:
        if layout.grid is None:
            return None
        start = indices[placed]
        stop = start + layout.tokens
        positions[:, start:stop] = positions[0, start] + np.indices((1, *layout.grid)).reshape(3, -1)
        positions[:, stop:] -= layout.tokens - max(layout.grid)
        placed += layout.tokens
    return positions
