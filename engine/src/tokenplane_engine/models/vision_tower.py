"""The base of every vision tower: the network that turns a picture into rows for a language model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from tokenplane import Array
from tokenplane_engine.checkpoints.tensors import Weight, take_tensor
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Recorder, Value
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.module import Module
from tokenplane_engine.pictures.processor import PictureProcessor


class VisionTower(Module):
    """Runs as two graphs, since a graph keeps its number of rows.

    `encode` has a row for each patch of a tile. The rows of each square of `merge` x `merge` patches are then laid
    side by side, and `connect` makes one token's embedding of them.

    Both return a list of levels. The first replaces the image tokens' embeddings, and any others are deepstack
    features.
    """

    processor_class: ClassVar[type[PictureProcessor]]
    prefix: ClassVar[str] = ""
    """What the names of its tensors start with, after any "model."."""
    tensor_names: ClassVar[Mapping[str, str]] = {}
    """The checkpoint's names for its attributes, where they differ."""

    processor: PictureProcessor
    image_token_id: int
    merge: int
    max_patches: int
    """Of one tile."""
    position_table: Parameter
    """It stays on the host, for `inputs`."""

    def __init__(self, config: Mapping[str, Any], processor: Any, text_width: int) -> None:
        """`config` is all of `config.json`, and `processor` is of `processor_class`."""
        raise NotImplementedError

    def members(self) -> Iterator[tuple[str, Module | Parameter]]:
        for name, member in super().members():
            yield self.tensor_names.get(name, name), member

    def inputs(self, tile: Array, position_table: Array) -> dict[str, Array]:
        """Return the rows of each input that `encode` declares, in `merging_order`."""
        raise NotImplementedError

    def encode(self, recorder: Recorder) -> list[Value]:
        raise NotImplementedError

    def connect(self, levels: Sequence[Value]) -> list[Value]:
        raise NotImplementedError


class PatchEmbedding(Linear):
    """A convolution whose stride is its kernel's size. That is a projection of each patch's pixels."""

    def __init__(self, patch_shape: tuple[int, ...], outputs: int) -> None:
        self.inputs = math.prod(patch_shape)
        super().__init__(self.inputs, outputs, bias=True)
        self._stored_shape = (outputs, *patch_shape)

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        kernel = take_tensor(tensors, f"{prefix}weight", self._stored_shape)
        shape = self.weight.shape
        tensors[f"{prefix}weight"] = Weight(shape=shape, dtype=kernel.dtype, load=lambda: kernel.load().reshape(shape))
